"""The core: sessions turn hidden states into scores, and the guard turns those into verdicts."""
