"""From the user's graph to kernel specs. Nothing here depends on the machine."""
