"""What an op is: its base classes, its fields, its mappings from files, and the registry."""
