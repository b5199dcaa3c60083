"""The code of expressions and reductions, which the kernels of every machine share."""
