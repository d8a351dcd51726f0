"""Spreadsheets and manifests, and the slide and patient ids in them."""
