compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
deepspeed_config:
  zero_stage: 3
  gradient_accumulation_steps: 1
num_processes: 2
sharded_ckpt: true  # the only change from a stock setup
