"""Dataset sources: each resolves one kind of location to files, or directly to samples."""
