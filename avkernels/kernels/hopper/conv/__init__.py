"""The causal Conv3d as an implicit GEMM over halo tiles. kernel.py has the whole schedule."""
