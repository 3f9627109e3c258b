"""Any pointwise formula, compiled from its own source."""
