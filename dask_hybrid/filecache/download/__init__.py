"""Fetching objects from their sources into the disk store."""
