"""How long tasks take on each device, and the history that keeps this between runs.

The scheduler learns the durations; the optimizer reads them too.
"""
