"""A persistent ping-pong GEMM with pluggable epilogues. kernel.py describes the warp roles and the protocol."""
