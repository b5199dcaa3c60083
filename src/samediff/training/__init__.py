"""Updaters, schedules, evaluation and the training loop."""
