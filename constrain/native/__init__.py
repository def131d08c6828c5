"""The C++ mask engine: token trie, automata, parser and masks."""
