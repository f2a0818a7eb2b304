"""Files, text, hardware and the log. Nothing here knows of images or models."""
