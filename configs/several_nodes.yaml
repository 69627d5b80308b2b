# On each node, with output_dir on a file system that all of them share:
# accelerate launch --config_file configs/several_nodes.yaml --machine_rank $NODE --main_process_ip $FIRST_NODE \
#     -m omniweave train --fsdp_size 16 --ep_size 8 --cp_size 4 ...
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
main_process_port: 29500
mixed_precision: bf16
num_machines: 2
num_processes: 16
rdzv_backend: static
same_network: true
