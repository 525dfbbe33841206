"""The weight gradient of the conv."""
