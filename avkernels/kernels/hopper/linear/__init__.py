"""Linear layers and LayerNorm on rows, whose number may be known only on the device."""
