"""AnyRes image kernels."""
