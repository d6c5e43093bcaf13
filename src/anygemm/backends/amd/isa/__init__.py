"""AMD's instructions, and the targets that have them."""
