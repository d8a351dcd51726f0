"""Fits and measures the tissue mask on a folder of labelled pictures. See docs/tissue.md."""
