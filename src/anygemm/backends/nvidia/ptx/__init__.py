"""PTX instructions, named as in the PTX manual."""
