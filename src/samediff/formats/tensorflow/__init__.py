"""Reads TensorFlow graphs and SavedModels, without TensorFlow."""
