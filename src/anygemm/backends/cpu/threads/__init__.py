"""The threads that run tasks: our own pool, or the OpenMP team of another library."""
