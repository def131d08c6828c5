"""What is audited: cases, the files that hold them, and the built-in suites."""
