from netlathe.cache import Cache


def test_least_recently_used_entry_is_evicted(tmp_path):
    cache = Cache(tmp_path / "cache", max_bytes=250)

    def store_entry(key, size=100):
        (tmp_path / key).mkdir()
        (tmp_path / key / "file").write_text(key * size)
        cache.store_entry(key, tmp_path / key)

    store_entry("a")
    store_entry("b")
    assert cache.fetch_entry("a", tmp_path / "used")
    store_entry("c")
    store_entry("d", size=251)
    assert [key for key in "abcd" if cache.fetch_entry(key, tmp_path / f"out-{key}")] == ["a", "c"]
    assert (tmp_path / "out-c/file").read_text() == "c" * 100
