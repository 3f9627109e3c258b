"""How a model learns: rules, optimisers and their settings."""
