"""Bundles: their format, their binding to a model, and where to find them."""
