"""Each back end offers its plans for a problem, best first, and runs them."""
