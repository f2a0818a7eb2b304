"""Triton on a bundle. Nothing here imports PyTorch."""
