"""Starting and scaling clusters of a CPU pool and a GPU pool, and checking them.

`cluster.HybridCluster` is the way in. This file imports nothing, as workers import the package.
"""
