"""Copying files before they are read, for users and for the scheduler."""
