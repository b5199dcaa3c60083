"""Ensembles of decision trees, walked through one table of nodes without branches."""
