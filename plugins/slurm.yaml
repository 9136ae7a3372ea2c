# Two pools of SLURM jobs. Copy this to ~/.config/dask/, fit it to your site, and then:
#
#   cluster = dh.HybridCluster()
#   print(cluster.job_script())
#   cluster.adapt(cpu=(0, 10), gpu=(0, 2))

# What both pools share is ordinary dask-jobqueue configuration.
jobqueue:
  slurm:
    account: null             # sbatch -A
    interface: null           # The network that login and compute nodes share, such as ib0.
    walltime: "02:00:00"      # Keep the quotes: YAML reads 2:00:00 as the number 7200.
    log-directory: null       # For the jobs' output. null: the folder that you submit from.
    job-script-prologue: []   # Such as ["module load cuda"].

hybrid:
  cache:
    directory: null           # null: the node's scratch. "$TMPDIR/cache" is expanded on the node.
    max-size: null            # Such as 500 GB.

  # Each pool takes any option of dask_jobqueue.SLURMCluster's jobs.
  cluster:
    cpu:
      system: slurm
      queue: compute          # The partition.
      cores: 32
      memory: 120 GB
      jobs: 0                 # Submitted at once. scale() and adapt() change it.
    gpu:
      system: slurm
      queue: gpu
      gpus: 4                 # Adds --gres=gpu:4, unless a directive asks for GPUs already.
      cores: 32               # 4 drive the GPUs, and 28 join the CPU pool.
      memory: 240 GB
      jobs: 0
      handover: 10 minutes    # A job asks for its successor this long before its time is up.
      # job-extra-directives: ["--gres=gpu:a100:4"]
      # rmm-pool-size: 30 GB  # dask-cuda's options pass through.
