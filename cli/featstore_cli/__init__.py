"""The featstore command line, and the workflows that need both pixels and heads."""
