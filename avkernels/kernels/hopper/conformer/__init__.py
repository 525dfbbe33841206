"""The Conformer convolution module: prepare, expand (GEMM, GLU, depthwise), an optional row norm, and project."""
