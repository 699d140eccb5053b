"""Users' files and the public corpus."""
