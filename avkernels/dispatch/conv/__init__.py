"""The planner of the three conv ops, with its heuristics and launchers."""
