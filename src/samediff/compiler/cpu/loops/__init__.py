"""Loop nests: elementwise ops, views, reductions, and the epilogues of all other kernels."""
