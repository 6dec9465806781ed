"""The HTTP API. Routes translate and delegate; the logic is in the store and the backend."""
