"""Decides where and when tasks run. Events go in and placements come out.

Read `work` for what is left to do, `cluster` for what it costs where, `plan` for how it divides
between the pools, `placement` for what one worker takes, and `core` for the events.
Nothing here imports Dask, does I/O or reads the clock, so a simulator can drive it.
"""
