"""Products and convolutions of 8-bit codes, with exact sums in int32."""
