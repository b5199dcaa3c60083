"""Describing a graph to a person: counts, and a page that draws it."""
