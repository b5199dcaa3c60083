"""Measures of predictions against labels, which accumulate over batches."""
