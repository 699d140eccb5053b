"""Detectors: hidden states in, scores out. They hold no hooks and do no fitting."""
