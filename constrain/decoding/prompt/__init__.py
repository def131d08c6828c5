"""From appended text to token ids: contexts, chat layout, healing and overflow."""
