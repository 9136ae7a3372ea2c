"""Rewrites of array graphs that change no value: tiles, selections first, and merged tasks.

`rewriting` runs them in their order, for `dh.install`, `dh.optimize` and `dh.stream`.
"""
