"""Attention that never stores its matrix of scores."""
