"""Pools of jobs on a batch system, through dask-jobqueue."""
