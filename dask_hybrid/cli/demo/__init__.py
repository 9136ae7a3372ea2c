"""``dask-hybrid demo``: K-means three ways, on made-up points or on the user's file."""
