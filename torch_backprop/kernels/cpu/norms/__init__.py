"""The mean-and-variance norms."""
