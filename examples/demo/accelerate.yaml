compute_environment: LOCAL_MACHINE
# With ACCELERATE_USE_CPU=true this starts several CPU ranks, which MULTI_CPU does not.
distributed_type: MULTI_GPU
num_processes: 2
sharded_ckpt: true
