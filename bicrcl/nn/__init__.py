"""The network, and its faster forms."""
