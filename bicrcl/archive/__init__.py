"""Labelling an archive."""
