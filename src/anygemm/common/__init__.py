"""Pieces of kernels, written once in the kernel language for every target."""
