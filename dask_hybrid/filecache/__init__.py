"""The ``ssdcache::`` filesystem, and the disk store that it shares with the result cache.

From the disk up: `store` (with `index`, `entry`, `space`, `eviction`, `wants`) keeps copies;
`downloader` (with `opening`, `copier`, `transfer`, `sources`) fetches them; `planner` prefetches;
`reader` and `filesystem` face fsspec.
"""

from dask_hybrid.filecache.filesystem import SSDCacheFileSystem

__all__ = ["SSDCacheFileSystem"]
