"""NVIDIA GPUs from Ampere on: instructions, kernels and the driver."""
