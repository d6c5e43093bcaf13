"""CPUs: one set of schedules at the host's vector width, on a native thread pool."""
