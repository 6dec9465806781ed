"""The worker: it claims steps, and runs each in a child process. Only that child loads torch."""
