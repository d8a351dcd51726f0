"""Statistics of held-out predictions."""
