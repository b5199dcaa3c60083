"""Colours, resizing, sampling and boxes."""
