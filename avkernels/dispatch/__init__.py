"""Which backend and tile config run a call, and the compile cache."""
