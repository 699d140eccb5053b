"""Reading hidden states from a Hugging Face model."""
