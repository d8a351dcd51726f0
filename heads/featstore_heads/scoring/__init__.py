"""A trained model on other slides."""
