"""An OpenAI-compatible server around a `GuardedModel`."""
