"""One training step: its programs, gradient accumulation, data parallelism and diagnosis."""
