# accelerate launch --config_file configs/one_node.yaml -m omniweave train --fsdp_size 8 --cp_size 2 ...
# Sharding is chosen when the model loads, so Accelerate only starts the processes.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
mixed_precision: bf16
num_machines: 1
num_processes: 8
