"""NVIDIA GPUs from Ampere on: instructions, schedules and the driver."""
