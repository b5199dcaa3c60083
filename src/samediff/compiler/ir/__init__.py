"""What the passes hand to each other: lowered ops, expressions, buffers, kernel specs and steps."""
