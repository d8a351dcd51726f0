"""Several models on the same folds, and the paired differences between them."""
