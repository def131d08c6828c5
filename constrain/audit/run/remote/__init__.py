"""A candidate that is an OpenAI-compatible server: its `client`, what it is asked in the `protocol`, and the
`examination` of a case on it."""
