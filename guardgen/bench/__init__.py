"""`guardgen bench`: what the guard costs, as ratios to the bare model within one run."""
