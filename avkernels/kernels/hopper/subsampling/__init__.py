"""The strided stages of the FastConformer's subsampling stack."""
