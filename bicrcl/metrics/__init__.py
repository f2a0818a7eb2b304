"""Scores, and a run's history."""
