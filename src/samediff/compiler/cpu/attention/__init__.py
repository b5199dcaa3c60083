"""Attention that never stores its scores: an encoder's in tiles, and a decoder's whole."""
