"""A whole slide: its pyramid, its scale, its tissue and a pathologist's outlines on it."""
