"""A bundle's steps, configs, engines and versions. Nothing here imports PyTorch."""
