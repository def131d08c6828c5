"""A report for people: its verdict, and its tables in the terminal, in Markdown and in HTML."""
