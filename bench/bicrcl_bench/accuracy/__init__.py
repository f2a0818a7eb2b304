"""The paper's studies, and the choice of a depth."""
