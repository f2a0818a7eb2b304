"""A slide's tiles with their answers, as a table, as outlines and as a picture."""
