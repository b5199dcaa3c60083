"""Updaters (optimizers), and what shapes their steps: schedules, regularisation and clipping."""
