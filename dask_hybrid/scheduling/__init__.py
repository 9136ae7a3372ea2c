"""Placing tasks on CPU and GPU workers.

`policy.Policy` and all that it imports are plain Python: events go in, placements come out, and
the time is an argument. `plugin`, `gate`, `survey` and `roster` are the contact with Dask.
"""
