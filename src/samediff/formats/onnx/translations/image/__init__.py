"""Decoding, resizing and sampling images."""
