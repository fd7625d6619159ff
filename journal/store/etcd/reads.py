"""Reads that are asked for in one turn of the loop share a call, which costs far more than a key does."""

import asyncio
from collections.abc import Sequence
from copy import copy
from typing import Any, TypeAlias

from aetcd import rpc

from cellmesh.journal.store.contract import Full
from cellmesh.journal.store.etcd.cluster import Cluster
from cellmesh.journal.store.etcd.errors import Compacted, TooLarge
from cellmesh.journal.store.etcd.namespace import MAX_OPERATIONS

_Read: TypeAlias = tuple[Any, "asyncio.Future[Any]"]


class Reads:
    """A call is sent after all of its reads were asked for, so each is as linearizable as it is alone."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._gathering: list[_Read] = []
        self.calls: set[asyncio.Task[None]] = set()

    def read(self, request: Any) -> "asyncio.Future[Any]":
        read: _Read = request, asyncio.get_running_loop().create_future()
        if 0 < len(self._gathering) < MAX_OPERATIONS:
            self._gathering.append(read)
        else:
            self._gathering = [read]
            # Not by the loop's factory: an eager task would send each read alone, and so in no order.
            self.calls.add(call := asyncio.Task(self._answer(self._gathering)))
            call.add_done_callback(self.calls.discard)
        return read[1]

    def read_in_order(self, requests: Sequence[Any]) -> "asyncio.Future[list[Any]]":
        """Up to `MAX_OPERATIONS`. No answer is older than the one before it."""
        if len(self._gathering) + len(requests) > MAX_OPERATIONS:
            self._gathering = []
        return asyncio.gather(*map(self.read, requests))

    async def together(self, requests: Sequence[Any]) -> list[Any]:
        """The answers, all of one revision. There are none if the requests must be made one by one."""
        transaction = rpc.TxnRequest(success=[rpc.RequestOp(request_range=each) for each in requests])
        try:
            answer = await self._cluster.call(lambda stubs: stubs.kv.Txn, transaction)
        except (TooLarge, Compacted, Full):  # Over its quota, etcd may refuse even one that only reads.
            return []
        return [each.response_range for each in answer.responses]

    async def _answer(self, reads: list[_Read]) -> None:
        if reads is self._gathering:
            self._gathering = []
        requests = [request for request, _ in reads]
        try:
            if len(reads) == 1:
                answers = [await self._cluster.call(lambda stubs: stubs.kv.Range, requests[0])]
            elif not (answers := await self.together(requests)):
                for read in reads:
                    await self._answer([read])
                return
            for (_, outcome), answer in zip(reads, answers, strict=True):
                if not outcome.done():
                    outcome.set_result(answer)
        except Exception as error:
            for _, outcome in reads:
                if not outcome.done():  # A copy, because each caller's traceback is added to what it gets.
                    outcome.set_exception(copy(error))
        finally:
            for _, outcome in reads:
                outcome.cancel()
