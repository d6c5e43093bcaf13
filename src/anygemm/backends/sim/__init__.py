"""Runs GPU kernels on the CPU, wave by wave, and reports what a card would let pass."""
