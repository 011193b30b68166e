"""The checks of NCCL and RCCL themselves."""
