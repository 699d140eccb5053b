"""The `guardgen` command. It parses and prints, and imports torch only where one is needed."""
