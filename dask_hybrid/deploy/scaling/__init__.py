"""Adaptive scaling: the work that is left, the pool sizes that it calls for, and the resizing."""
