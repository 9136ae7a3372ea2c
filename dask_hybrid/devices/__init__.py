"""Which device a worker has, moving arrays to it, and timing a call."""
