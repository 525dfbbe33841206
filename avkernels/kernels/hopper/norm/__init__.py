"""Norm + SiLU on channels-last tensors, at the speed of a copy."""
