"""Data types, symbolic sizes, value types and errors."""
