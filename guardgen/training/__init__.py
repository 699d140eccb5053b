"""Making bundles: the corpus, the activation cache, fitting and thresholds."""
