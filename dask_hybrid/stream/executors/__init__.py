"""Running a stream's stages in local processes, in threads or on a cluster."""
