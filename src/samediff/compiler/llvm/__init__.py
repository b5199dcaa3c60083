"""From instructions to running code. Nothing here knows about graphs."""
