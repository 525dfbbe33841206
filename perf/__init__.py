"""Benchmarks: the roofline table, the sweep and the whole-model tables."""
