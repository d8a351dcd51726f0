"""Jobs that need both pixels and heads."""
