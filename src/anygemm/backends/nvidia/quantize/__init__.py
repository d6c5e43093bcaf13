"""Fast quantizers for bfloat16 activations."""
