"""Building blocks that the Hopper kernels share. Every module here imports the DSL."""
