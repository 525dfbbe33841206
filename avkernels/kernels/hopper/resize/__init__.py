"""Antialiased bicubic resize of a ragged batch into normalised tiles, on the integer tensor cores."""
