"""The immutable grammar tree, and the readers that build it from regexes, Lark and GBNF."""
