"""Plain, checked descriptions of a product and its operands. They hold no addresses."""
