"""One planner for each family of processors: its settings, its resize jobs and its outputs."""
