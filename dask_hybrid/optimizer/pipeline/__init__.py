"""A chain of steps: its profile, its costs and its best order.

The optimizer and the stream both plan with it.
"""
