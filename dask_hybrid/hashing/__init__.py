"""Digests of code and values that are equal in every process."""
