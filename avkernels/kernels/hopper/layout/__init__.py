"""The transposition between NCDHW and NDHWC."""
