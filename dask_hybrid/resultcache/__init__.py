"""Results of declared steps on the node's disk, and what makes one stale."""
