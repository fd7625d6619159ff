from types import SimpleNamespace

from cellmesh.coordinator.runs import spills
from cellmesh.coordinator.runs.spills import IDLE_SECONDS, Cache, Version


def test_a_value_that_no_run_uses_leaves_the_cache_before_it_is_full(monkeypatch):
    cache, version, now = Cache(), Version(b"", 0, b"", b"value"), 0
    monkeypatch.setattr(spills, "time", SimpleNamespace(monotonic=lambda: now))
    cache.put("used", version)
    cache.put("idle", version)
    now = IDLE_SECONDS
    assert cache.get("used") == version
    now += 1
    cache.put("new", version)
    assert [cache.get(name) for name in ("used", "idle", "new")] == [version, None, version]
