"""What the vendors' GEMM libraries and the engines' own kernels launch."""
