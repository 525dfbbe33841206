"""Wan's original classes, and the copies of them in DiffSynth, ComfyUI and other projects.

They are recognized by the classes that their module holds, whatever its path. No source is recorded as tested, so each
process compares the fused code with the copy that it has.
"""
