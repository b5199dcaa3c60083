"""The ops that compile to machine code, with the small composites that belong beside them."""
