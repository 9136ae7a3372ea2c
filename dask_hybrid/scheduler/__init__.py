"""The scheduler plugin. `policy` makes the decisions; the rest is its contact with Dask."""
