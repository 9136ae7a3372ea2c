"""Digests of code and values, which are equal across processes.

`hasher` walks a graph of objects, and `objects` says which function describes each type. The result
cache keys its entries by these digests. `code` has the far cheaper digest of learned durations.
"""
