"""Ops on quantised tensors and packed weights."""
