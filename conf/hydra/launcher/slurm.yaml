# A Slurm job array. A job that is pre-empted or out of time saves, requeues and goes on.
defaults:
  - submitit_slurm

name: featmix
timeout_min: 1440
# A GPU and 8 cores for each rank, be it a task or a process that featmix starts.
gpus_per_node: ${featmix.slurm_gpus:${featmix.device_count:${runtime.devices}},${.tasks_per_node},${.nodes}}
cpus_per_task: ${featmix.slurm_cpus:8,${featmix.device_count:${runtime.devices}},${.tasks_per_node},${.nodes}}
# For each core. Many clusters' default is too little for torch and its loader's workers.
mem_gb: ${featmix.slurm_memory:4}
signal_delay_s: 300
max_num_timeout: 1000
# Task 0 must outlive the others, to save and to requeue.
setup: [export SLURM_KILL_BAD_EXIT=0]
