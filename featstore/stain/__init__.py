"""Vahadane stain normalisation: one fit per slide, applied to the canvas."""
