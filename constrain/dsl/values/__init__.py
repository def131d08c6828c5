"""What can be added to an `lm`: grammars, programs and the f-strings that hold them."""
