"""The slides, rows and folds of an experiment."""
