"""From a float graph and some of its inputs to a graph with 8- or 4-bit weights."""
