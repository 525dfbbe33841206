"""Triton kernels for GPUs from sm80 up."""
