"""From new labels to a live version, in one step."""
