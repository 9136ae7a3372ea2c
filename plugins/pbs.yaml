# Two pools of PBS jobs. Copy this to ~/.config/dask/, fit it to your site, and then:
#
#   cluster = dh.HybridCluster()
#   print(cluster.job_script())
#   cluster.adapt(cpu=(0, 10), gpu=(0, 2))

# What both pools share is ordinary dask-jobqueue configuration.
jobqueue:
  pbs:
    account: null             # qsub -A
    interface: null           # The network that login and compute nodes share, such as ib0.
    walltime: "02:00:00"
    log-directory: null       # For the jobs' output. null: the folder that you submit from.
    job-script-prologue: []   # Such as ["module load cuda"].

hybrid:
  cache:
    directory: $TMPDIR/dask-hybrid  # Expanded on the node, where PBS makes one for each job.
    max-size: null            # Such as 500 GB.

  # Each pool takes any option of dask_jobqueue.PBSCluster's jobs.
  cluster:
    cpu:
      system: pbs
      queue: workq
      cores: 32
      memory: 120 GB
      jobs: 0                 # Submitted at once. scale() and adapt() change it.
    gpu:
      system: pbs
      queue: gpu
      gpus: 4                 # Adds ngpus=4 to the select line, unless you write your own.
      cores: 32               # 4 drive the GPUs, and 28 join the CPU pool.
      memory: 240 GB
      jobs: 0
      handover: 10 minutes    # A job asks for its successor this long before its time is up.
      # resource-spec: select=1:ncpus=32:mem=224GB:ngpus=4:gpu_type=a100
      # rmm-pool-size: 30 GB  # dask-cuda's options pass through.
