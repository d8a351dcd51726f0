"""Which slides are the same slide, and which patients may be the same person."""
