"""One member of the cluster: its channels, and the token that it gave us."""

import asyncio
import ssl
import time
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeAlias

import grpc
from aetcd import rpc

from cellmesh.journal.store.contract import StoreError
from cellmesh.journal.store.etcd.errors import AuthIsOff, TokenExpired, explained
from cellmesh.journal.store.options import StoreOptions
from cellmesh.journal.store.renewable import Renewable

MAX_ANSWER_BYTES = 16 * 1024 * 1024
CHANNEL_OPTIONS = (
    ("grpc.max_receive_message_length", MAX_ANSWER_BYTES),
    ("grpc.enable_retries", 0),
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),
    # By default gRPC would wait up to two minutes to notice that a member is back.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 300),
    ("grpc.dns_min_time_between_resolutions_ms", 1000),
    # etcd hangs up on a client that pings more often than every 5 s.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 5000),
    ("grpc.http2.ping_timeout_ms", 5000),
)
REQUIRE_LEADER = (("hasleader", "true"),)


class Stubs:
    def __init__(self, channel: Any, credentials: Any) -> None:
        self.credentials = credentials
        self.kv = rpc.KVStub(channel)
        self.lease = rpc.LeaseStub(channel)
        self.auth = rpc.AuthStub(channel)
        self.maintenance = rpc.MaintenanceStub(channel)
        self.watch = rpc.WatchStub(channel)
        # A stream of one message each way is a plain call on the wire, and needs no thread to feed it.
        self.keep_alive = channel.unary_unary(
            "/etcdserverpb.Lease/LeaseKeepAlive",
            request_serializer=rpc.LeaseKeepAliveRequest.SerializeToString,
            response_deserializer=rpc.LeaseKeepAliveResponse.FromString,
        )


Method: TypeAlias = Callable[[Stubs], Any]


def tls_credentials(name: str, options: StoreOptions) -> Renewable[Any]:
    files = options.ca, options.cert, options.key
    return Renewable(files, partial(_credentials, name, options), StoreError)


def _credentials(name: str, options: StoreOptions) -> Any:
    if bool(options.cert) != bool(options.key):
        raise StoreError(
            f"{name}: a client certificate needs both CELLMESH_STORE_CERT and CELLMESH_STORE_KEY"
        )
    try:
        ca, key, cert = (
            Path(file).read_bytes() if file else None for file in (options.ca, options.key, options.cert)
        )
    except OSError as error:
        raise StoreError(f"{name}: cannot read {error.filename}: {error.strerror}") from error
    # gRPC would report a bad file only as a failure to connect.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        if options.ca:
            context.load_verify_locations(options.ca)
    except ssl.SSLError as error:
        raise StoreError(f"{name}: {options.ca} is not a PEM certificate") from error
    try:
        if options.cert:
            context.load_cert_chain(options.cert, options.key, password="")
    except ssl.SSLError as error:
        raise StoreError(
            f"{name}: {options.cert} and {options.key} are not a PEM certificate and its unencrypted key"
        ) from error
    return grpc.ssl_channel_credentials(ca, key, cert)


class Endpoint:
    def __init__(self, target: str, tls: Renewable[Any] | None, options: StoreOptions) -> None:
        self.target, self._tls = target, tls
        self._channels: list[Any] = []
        """Those from before a renewal stay open, for their calls and watches."""
        self._login = rpc.AuthenticateRequest(name=options.user, password=options.password)
        self._token: str | None = None
        self._logging_in = asyncio.Lock()
        self._stubs = self._connect(grpc.aio)

    @cached_property
    def _blocking_stubs(self) -> Stubs:
        return self._connect(grpc)

    async def call(self, method: Method, request: Any, timeout: float) -> Any:
        deadline = time.monotonic() + timeout
        token = self._token
        if token is not None or not self._login.name:
            try:
                return await self._send(method, request, deadline, self._metadata())
            except TokenExpired:
                if not self._login.name:
                    raise
        # A login costs etcd a password hash, so all calls that met one expired token share one.
        async with self._logging_in:
            if self._token is token:
                try:
                    self._token = (
                        await self._send(_authenticate, self._login, deadline, REQUIRE_LEADER)
                    ).token
                except AuthIsOff:
                    self._token = ""
        return await self._send(method, request, deadline, self._metadata())

    def call_blocking(self, method: Method, request: Any, deadline: float) -> Any:
        if self._token is not None or not self._login.name:
            try:
                return self._send_blocking(method, request, deadline, self._metadata())
            except TokenExpired:
                if not self._login.name:
                    raise
        try:
            self._token = self._send_blocking(_authenticate, self._login, deadline, REQUIRE_LEADER).token
        except AuthIsOff:
            self._token = ""
        return self._send_blocking(method, request, deadline, self._metadata())

    def open_watch(self, request: Any) -> Any:
        return self._stubs.watch.Watch(iter([request]), metadata=self._metadata())

    def explained(self, error: Any) -> StoreError:
        return explained(f"etcd at {self.target}", error, tls=self._tls is not None)

    async def close(self) -> None:
        for channel in self._channels:
            if isinstance(channel, grpc.aio.Channel):
                await channel.close()
            else:
                channel.close()

    def _connect(self, flavour: Any) -> Stubs:
        target, credentials = f"dns:///{self.target}", self._tls and self._tls.latest()
        if credentials is None:
            channel = flavour.insecure_channel(target, CHANNEL_OPTIONS)
        else:
            channel = flavour.secure_channel(target, credentials, CHANNEL_OPTIONS)
        self._channels.append(channel)
        return Stubs(channel, credentials)

    def _renewed(self, stubs: Stubs, flavour: Any) -> Stubs:
        """After a failed call. A channel would go on reconnecting with the TLS files that it began with."""
        is_current = self._tls is None or stubs.credentials is self._tls.latest()
        return stubs if is_current else self._connect(flavour)

    def _metadata(self) -> tuple[tuple[str, str], ...]:
        return (*REQUIRE_LEADER, ("token", self._token)) if self._token else REQUIRE_LEADER

    async def _send(self, method: Method, request: Any, deadline: float, metadata: Any) -> Any:
        try:
            return await method(self._stubs)(request, timeout=deadline - time.monotonic(), metadata=metadata)
        except grpc.RpcError as error:
            self._stubs = self._renewed(self._stubs, grpc.aio)
            raise self.explained(error) from None

    def _send_blocking(self, method: Method, request: Any, deadline: float, metadata: Any) -> Any:
        try:
            return method(self._blocking_stubs)(
                request, timeout=deadline - time.monotonic(), metadata=metadata
            )
        except grpc.RpcError as error:
            self._blocking_stubs = self._renewed(self._blocking_stubs, grpc)
            raise self.explained(error) from None


def _authenticate(stubs: Stubs) -> Any:
    return stubs.auth.Authenticate
