"""The far side of the cache: bytes together with their version, from any fsspec filesystem.

Where each reply says which version it belongs to, an object is read in parallel ranges. From every
other filesystem, it is read as one stream.
"""
