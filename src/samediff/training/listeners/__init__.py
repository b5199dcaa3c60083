"""Listeners (callbacks): the hooks into training, and those that are provided."""
