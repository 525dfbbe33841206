"""Flash attention with relative positions."""
