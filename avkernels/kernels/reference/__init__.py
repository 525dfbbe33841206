"""Plain PyTorch: the CPU path, the fp32 path and every backward."""
