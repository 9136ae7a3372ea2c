"""Where stages run, on this machine or on a cluster, and how many tasks are in flight."""
