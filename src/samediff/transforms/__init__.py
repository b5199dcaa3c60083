"""Graph to graph: copying, rewriting, decomposing and finding weights."""
