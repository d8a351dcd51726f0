"""Finds slide files, opens them, and reads their pixels and their scale."""
