"""Finds where two models, or two ways of running one, diverge."""
