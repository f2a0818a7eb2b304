"""Judging one model or an update, and the report on it."""
