def pytest_collection_modifyitems(items):
    """Run the worker's few, long tests first, so that the xdist processes finish together."""
    items.sort(key=lambda item: item.path.parent.name != "worker")
