"""A graph and feeds in, arrays out."""
