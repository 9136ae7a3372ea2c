"""A worker's GPU: finding it, running calls on it, and keeping data there between tasks.

`worker_plugin` hooks into a GPU worker. It stores results in `worker_data`, and runs each task
through `execution`, which passes `arrays` between hybrid `calls`, Dask's slicing and joining and,
in `acceleration`, its other operations. `gpu` holds what the worker's tasks share, such as its
`memory`, and has the one way to launch a call.
"""
