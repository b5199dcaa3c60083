"""Making tensors, and indexing, padding and splitting them."""
