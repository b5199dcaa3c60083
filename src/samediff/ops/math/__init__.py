"""Elementwise functions, statistics, sorting and random numbers."""
