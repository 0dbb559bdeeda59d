"""Looking into a model, and changing it."""
