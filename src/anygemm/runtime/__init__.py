"""Plans, their launches, and the arguments and compiled kernels that those need."""
