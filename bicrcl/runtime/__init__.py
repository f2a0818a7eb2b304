"""A bundle, local or served. Nothing here imports PyTorch."""
