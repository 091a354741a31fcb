"""What the vendors' GEMM libraries launch."""
