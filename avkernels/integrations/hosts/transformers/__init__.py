"""The speech encoders and image processors of transformers."""
