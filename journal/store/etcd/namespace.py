"""Our keys, conditions and writes as etcd's messages, all under one namespace."""

from typing import Any

from aetcd import rpc

from cellmesh.journal.store.contract import Condition, Created, Delete, Item, Modified, Page, Put, Write
from cellmesh.journal.store.groups import Member

MAX_OPERATIONS = 128
MAX_REQUEST_BYTES = 1280 * 1024
"""etcd's defaults, less room for the ends of ranges. A nested transaction gets the operations that its
parent leaves."""
FRAMING_BYTES = 32
PAST_EVERY_KEY = b"\xff"
"""No UTF-8 text holds this byte."""


class Namespace:
    def __init__(self, name: str) -> None:
        self._root = f"{name}/".encode()
        self._marker = self._root + PAST_EVERY_KEY
        self.whole = self._root, self._marker + b"\0"
        """The range of its keys and its marker."""

    def key(self, key: str) -> bytes:
        return self._root + key.encode()

    def name(self, key: bytes) -> str:
        return key[len(self._root) :].decode()

    def span(self, prefix: str) -> tuple[bytes, bytes]:
        return self.key(prefix), self.key(prefix) + PAST_EVERY_KEY

    def item(self, pair: Any) -> Item:
        return Item(self.name(pair.key), pair.value, pair.create_revision, pair.mod_revision)

    def page(self, answer: Any) -> Page:
        return Page(list(map(self.item, answer.kvs)), answer.header.revision, answer.more)

    def probe(self) -> Any:
        return rpc.RangeRequest(key=self._marker, count_only=True)

    def fits(self, members: int, widest: int, size: int) -> bool:
        framing = members * widest * 4 * (len(self._root) + FRAMING_BYTES)
        return members + 1 + widest <= MAX_OPERATIONS and size + framing <= MAX_REQUEST_BYTES

    def transaction(self, group: list[Member]) -> Any:
        """Even a lone member is nested: etcd may judge a flat transaction with no write on stale data.

        A condition that all members have, such as their cell's lease, is sent and judged once.
        """
        request = rpc.TxnRequest()
        common = set(group[0].conditions).intersection(*(member.conditions for member in group[1:]))
        for condition in common:
            self.add_condition(request, condition)
        for member in group:
            nested = request.success.add().request_txn
            nested.SetInParent()
            for condition in member.conditions:
                if condition not in common:
                    self.add_condition(nested, condition)
            for write in member.writes:
                self.add_write(nested, write)
        if any(member.puts for member in group):
            # etcd's quota and its NOSPACE alarm count only the puts at the top of a transaction.
            request.success.add().request_put.key = self._marker
        return request

    def add_condition(self, transaction: Any, condition: Condition) -> None:
        add, compare = transaction.compare.add, rpc.Compare
        if isinstance(condition, Created):
            add(key=self.key(condition.key), target=compare.CREATE, create_revision=condition.revision)
        elif isinstance(condition, Modified):
            add(key=self.key(condition.key), target=compare.MOD, mod_revision=condition.revision)
        else:
            start, end = self.span(condition.prefix)
            add(
                key=start,
                range_end=end,
                target=compare.MOD,
                result=compare.LESS,
                mod_revision=condition.since + 1,
            )

    def add_write(self, transaction: Any, write: Write) -> None:
        operation = transaction.success.add()
        if isinstance(write, Put):
            put = operation.request_put
            put.key, put.value, put.lease = self.key(write.key), write.value, write.lease
        elif isinstance(write, Delete):
            operation.request_delete_range.key = self.key(write.key)
        else:
            delete = operation.request_delete_range
            delete.key, delete.range_end = self.span(write.prefix)
