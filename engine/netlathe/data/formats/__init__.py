"""Dataset formats: each reader converts `DatasetFiles` from any source to a `SampleList`."""
