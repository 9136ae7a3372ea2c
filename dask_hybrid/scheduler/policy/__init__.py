"""Decides where and when tasks run. Events go in and placements come out.

Nothing here imports Dask, does I/O or reads the clock, so a simulator can drive it.
"""
