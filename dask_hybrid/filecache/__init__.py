"""The ``ssdcache::`` filesystem, and the disk store that it shares with the result cache."""
