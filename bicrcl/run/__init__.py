"""One call of training, and a run in memory and on disk."""
