"""Convolutions with a fraction of the multiplications, by Winograd's minimal filtering."""
