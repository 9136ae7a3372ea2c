"""The size-limited disk store that the file cache and the result cache share."""
