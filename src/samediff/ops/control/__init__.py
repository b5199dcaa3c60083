"""Conditionals, loops and assertions, and the lists and optionals that pass through them."""
