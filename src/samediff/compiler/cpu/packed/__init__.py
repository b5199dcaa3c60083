"""Products with weights that stay as narrow as in the file, and are widened in registers."""
