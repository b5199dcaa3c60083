"""Opening a model file."""
