"""What a check of NCCL or RCCL uses."""
