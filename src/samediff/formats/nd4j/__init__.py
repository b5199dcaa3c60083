"""Reading ND4J's files: SameDiff graphs (.fb) and arrays (.bin)."""
