"""The graph, its variables, and the contract that every op keeps."""
