"""CPUs: one set of kernels at the host's vector width, on a native thread pool."""
