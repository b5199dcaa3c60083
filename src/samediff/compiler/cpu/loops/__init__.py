"""Loop nests as threads and vectors take them, and the epilogues of all other kernels."""
