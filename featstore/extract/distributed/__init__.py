"""Extraction on Dask workers."""
