"""The order of the steps, and the memory that they share."""
