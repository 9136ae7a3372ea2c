"""Results on the node's disk, and what makes one stale.

As in ccache, an entry is named by the code and the arguments (`fingerprints`), and holds a record
of what the run read, which every hit checks (`input_versions`). `cache` is the one way in, and
`entries` has the format on disk.

On a miss, `hooks` passes what Python and fsspec report to a `recorder`. What they cannot report is
judged from the code's text (`reach`).
"""
