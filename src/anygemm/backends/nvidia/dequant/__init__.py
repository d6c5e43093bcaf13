"""The packed layout, and how its codes become MMA operands."""
