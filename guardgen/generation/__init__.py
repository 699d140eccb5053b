"""The state of one guarded `generate` call."""
