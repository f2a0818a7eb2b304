"""Latency, a server under load, and the check of a GPU."""
