"""What `shapes=` does, in every format, to a dimension that the file fixes."""
