"""Reading Dask's tasks: what they call, which files they name, and running several as one."""
