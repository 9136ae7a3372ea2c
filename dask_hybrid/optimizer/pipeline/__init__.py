"""A chain of steps, as the optimizer and the stream both plan it.

`ops` and `callees` read the chain from Dask's tasks. `profiler` keeps what is known of it, and has
`measurement` find out the rest. `planner` then chooses its order and its cache points.
"""
