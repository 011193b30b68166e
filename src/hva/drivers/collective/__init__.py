"""NCCL and RCCL: finding the library, its table, and its log."""
