"""The public functions: argument checks and torch.library registration."""
