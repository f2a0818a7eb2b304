"""The floor above export: serve a bundle, update it, and let a clinician teach it."""
