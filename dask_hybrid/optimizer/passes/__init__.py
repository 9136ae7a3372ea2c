"""The rewrites that the optimizer applies to a graph."""
