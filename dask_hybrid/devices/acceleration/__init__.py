"""Running Dask's own array operations with CuPy, for ``accelerate=True``.

`recognition` says which of a task's calls may move. `running` makes such a call on guarded
arrays, which allow only the `operations` that CuPy has, under the `rules` that give NumPy's result.
`grouping` has the kernels of xarray's groups and windows.
"""
