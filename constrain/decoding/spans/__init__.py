"""Where the output stands in its grammar: open spans, stops and budgets."""
