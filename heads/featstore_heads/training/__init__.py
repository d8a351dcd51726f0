"""Cross-validation, and the model that it writes."""
