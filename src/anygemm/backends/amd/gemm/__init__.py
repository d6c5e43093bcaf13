"""AMD's fast GEMM kernels, one in each file, and the loaders that they share."""
