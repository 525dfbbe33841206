"""`accelerate` and `restore`."""
