"""A chat in, tokens out, each with its message and its trust."""
