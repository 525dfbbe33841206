"""Speech encoders, independent of any host."""
