"""The ``ssdcache::`` filesystem, which reads another through the disk store.

A read goes from `filesystem`, which faces fsspec, through `target` and `reader`. If `freshness`
trusts the copy, that is all. Otherwise `download` asks one of the `sources`. `prefetch` downloads
ahead of the readers, and `versions` tells the result cache whether an object has changed.
"""

from dask_hybrid.filecache.filesystem import SSDCacheFileSystem

__all__ = ["SSDCacheFileSystem"]
