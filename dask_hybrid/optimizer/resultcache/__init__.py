"""Results of declared steps on the node's disk, and what makes one stale.

As in ccache, an entry is named by the code and the arguments (`fingerprints`), and holds a record
of what the run read (`recording`). On every hit, `invalidation` checks that against the present
`input_versions`. `cache` is the one way in: the optimizer's `task` and the stream both call it.
`entries` has the format on disk.
"""
