"""A graph as a part of a PyTorch or JAX program. Only the module for each imports it."""
