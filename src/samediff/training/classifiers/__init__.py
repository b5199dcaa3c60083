"""Tuning a classifier that came as a file: its head, its pictures and its data sets."""
