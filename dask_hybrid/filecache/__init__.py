"""The ``ssdcache::`` filesystem, which reads another through the disk store.

A read goes from `filesystem`, which faces fsspec, through `target` and `reader`. If `freshness`
trusts the copy, that is all. Otherwise `downloader` asks one of the `sources`. `prefetch` checks
and copies ahead of the readers, for users and for Dask's `jobs`.
"""
