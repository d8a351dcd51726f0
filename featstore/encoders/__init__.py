"""Encoders: loading their weights, and running them as fast as is accurate."""
