# Defaults. Change them as you would any Dask setting: in ~/.config/dask/*.yaml, with
# dask.config.set({"hybrid.cache.max-size": "200 GB"}), or DASK_HYBRID__CACHE__MAX_SIZE="200 GB".
hybrid:
  directory: null      # Home of the history and, by default, of both caches. null: the user's cache folder.
  history: true        # false neither reads nor writes learned durations.
  emulate-gpu: false   # Workers that advertise a GPU run the GPU body on host arrays.

  gpu:
    memory-limit: 0.8  # Device memory for resident data and running calls: a share of what is free, or a size.
    overlap: 5         # Tasks that a GPU worker runs beyond its threads, so that copies overlap kernels.
    on-error: cpu      # A body that fails only on the GPU: cpu runs it there, raise fails its task.
    emulated-bandwidth: 10 GB/s  # What an emulated GPU's uploads and downloads are charged at.

  scheduler:
    queue: tqdp        # tqdp: short jobs first, with ageing. fifo: in order of arrival.
    ageing: 0.75       # Each new job multiplies the estimates of the waiting ones by this.
    plain: any         # Where unmarked tasks may run: any, cpu or gpu.
    accelerate: false  # Dask's own array tasks may use the GPU.
    verify: 0          # The share of those tasks that is also computed on the host, and compared.

  cache:
    directory: null    # Where both caches live on each node (its SSD). null: under hybrid.directory.
    max-size: null     # Limit for both caches together. null: only min-free limits them.
    min-free: 2 GB     # The caches leave this much of the disk free.
    check: once        # When to ask whether an object changed: once (for each open), always, never, or a duration.
    connections: 32    # Requests that one process has in flight.
    retries: 5         # Further attempts after a timeout, 429, 5xx or cut-off body.
    timeout: 30s       # How long a request may stay silent.

  optimizer:
    reorder: true
    cache: true        # true: store what a step asks for. auto: also where it pays. false: neither.
    fuse: true
    profile-budget: 2s # Time that one call may spend measuring steps.

  cluster:             # What dh.HybridCluster() starts when it is given no pools.
    cpu: null          # Each is what cpu= and gpu= take.
    gpu: null

  stream:
    memory-limit: 1 GB # Samples that one stream prepares ahead.
    shuffle-buffer: null # Samples that it shuffles together. Default: half of its memory limit.
