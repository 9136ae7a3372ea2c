"""Measuring a chain's steps on a sample, and keeping what was measured.

`measurement` times the steps, `survey` adds trials of the planned order, `jobs` takes a survey to
where the data is, `store` keeps the outcome, and `profiler` decides what is still to be measured.
"""
