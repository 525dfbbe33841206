"""The backends. They never import each other, and each loads on first use."""
