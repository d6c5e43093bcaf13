"""The fast GEMM kernels, and the parts that the Hopper ones share."""
