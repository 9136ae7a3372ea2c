"""A stream's steps, grouped by where they run."""
