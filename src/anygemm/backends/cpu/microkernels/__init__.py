"""The microkernels that plug into `loop.py`, each with its preconditions and its plan."""
