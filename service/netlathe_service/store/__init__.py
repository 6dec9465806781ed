"""The SQL store: the source of truth for keys, jobs, steps and workers."""
