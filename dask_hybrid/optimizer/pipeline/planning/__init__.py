"""The cheapest order and cache points of a chain. Nothing here imports Dask or does I/O."""
