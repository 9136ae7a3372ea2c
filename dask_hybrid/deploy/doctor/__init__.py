"""The checks behind ``dask-hybrid doctor``."""
