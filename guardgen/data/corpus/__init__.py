"""The public corpus: downloading it, reading it, and composing training examples."""
