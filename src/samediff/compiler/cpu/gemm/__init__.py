"""Matrix products, and convolutions as implicit GEMM."""
