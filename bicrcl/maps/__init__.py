"""Maps of slides."""
