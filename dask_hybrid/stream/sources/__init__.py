"""Cutting a collection into the pieces that a stream reads."""
