from cellmesh.coordinator.runs import clock, queue_limit
from cellmesh.journal.store.contract import Delete, Put


async def test_few_newcomers_count_and_their_mark_holds_for_a_while(mesh, monkeypatch):
    store, time = mesh.store, clock.now()
    monkeypatch.setattr(queue_limit, "MAX_WAITING", 2)
    monkeypatch.setattr(clock, "now", lambda: time)
    await store.commit([Put("box/1", b""), Put("box/2", b"")])
    answers = [await queue_limit.is_full(store, "box/", str(n)) for n in range(5000)]
    assert answers == sorted(answers) and answers[-1] and not answers[0]
    await store.commit([Delete("box/1")])
    assert await queue_limit.is_full(store, "box/", "0")
    time += 1000 * queue_limit.MARK_SECONDS
    assert not await queue_limit.is_full(store, "box/", "0")
    assert await mesh.keys("full/") == []
