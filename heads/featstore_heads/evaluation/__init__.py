"""Statistics of held-out predictions, in NumPy: importing scikit-learn would outlast them."""
