"""Convolutions in which each channel reads only itself, or a small group."""
