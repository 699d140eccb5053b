"""The guard in front of another OpenAI-compatible server."""
