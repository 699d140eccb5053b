"""Reading users' prompt files."""
