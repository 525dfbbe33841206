"""CuTe DSL kernels for sm_90a, one folder per op. Each op's config.py imports without the DSL."""
