"""Run collective libraries over the simulated GPU: real NCCL, or a test double."""
