"""The code of expressions and reductions, which every family of kernels uses."""
