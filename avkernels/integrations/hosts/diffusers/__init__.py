"""The video VAEs of diffusers."""
