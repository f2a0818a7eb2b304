"""From DATA to labelled images, and to batches of their pixels."""
