"""Results of declared steps on the node's disk, and what makes one stale.

As in ccache, an entry is named by the code and the arguments (`fingerprints`), and holds a `record`
of what the run read (`recording`), which is checked on every hit. `cache` is the one way in: the
optimizer's `task` and the stream both call it. `entries` has the format on disk.
"""
