"""The ops as functions, in ND4J's groups: `graph.nn.relu(x)` and `samediff.nn.relu(array)`."""
