"""What etcd's and gRPC's errors mean to a caller."""

from typing import Any

from grpc import StatusCode

from cellmesh.journal.store.contract import Full, LeaseEnded, StoreError, Unavailable


class Unreachable(Unavailable):
    """The member is down, frozen or cut off. Another may do better."""


class TurnedAway(Unreachable):
    """The member refused before it proposed anything, so even a commit may be sent again."""


class TokenExpired(StoreError):
    """Nothing was applied."""


class AuthIsOff(StoreError):
    """A user was given to an etcd that has none."""


class Denied(StoreError):
    """The user's roles do not allow it."""


class TooLarge(StoreError):
    """The answer does not fit in a message."""


class Compacted(StoreError):
    """The revision is no longer kept."""


QUOTA = "its space quota is used up; compact and defragment it or raise the quota, then disarm the alarm"
CLIENT_CERTIFICATE = "check CELLMESH_STORE_CERT and CELLMESH_STORE_KEY"
LOGIN = "CELLMESH_STORE_USER and CELLMESH_STORE_PASSWORD"
GRANT = "give the user's role readwrite on the prefix NAMESPACE/"
NOT_ROOT = (
    "this etcd lets only the role root compact; "
    "start it with --auto-compaction-retention, and set CELLMESH_STORE_COMPACT=off"
)
UNTRUSTED = "its certificate is expired or untrusted; check CELLMESH_STORE_CA"
SCHEME = "check that the address has etcds:// if, and only if, the server uses TLS"

# etcd's own client also tells its errors apart by their text, since many share a status code.
CAUSES: tuple[tuple[str, type[StoreError], str], ...] = (
    ("database space exceeded", Full, QUOTA),
    ("requested lease not found", LeaseEnded, "the lease has ended"),
    ("has been compacted", Compacted, "the revision has been compacted"),
    ("received message larger than max", TooLarge, "an answer is too large"),
    ("etcdserver: no leader", TurnedAway, "it has no leader; check that most of its members are up"),
    ("etcdserver: too many requests", TurnedAway, "it is overloaded"),
    ("invalid auth token", TokenExpired, "it does not accept the token that it gave"),
    ("revision of auth store is old", TokenExpired, "its users or roles keep changing"),
    ("user name is empty", TokenExpired, f"it needs a user; set {LOGIN}"),
    ("authentication is not enabled", AuthIsOff, "it has no users"),
    ("authentication failed", StoreError, f"wrong user or password; check {LOGIN}"),
    ("etcdserver: permission denied", Denied, f"permission denied; {GRANT}"),
    ("certificate_verify_failed", Unreachable, UNTRUSTED),
    ("hostname verification", Unreachable, "its certificate is for another host name; check the address"),
    ("not in peer certificate", Unreachable, "its certificate is for another host name; check the address"),
    ("_alert_", Unreachable, f"it refused the client certificate; {CLIENT_CERTIFICATE}"),
    ("connection refused", Unreachable, "connection refused; check that it is running at this address"),
)
PASSING = (
    StatusCode.UNAVAILABLE,
    StatusCode.CANCELLED,
    StatusCode.UNKNOWN,
    StatusCode.INTERNAL,
    StatusCode.ABORTED,
)


def explained(name: str, error: Any, tls: bool) -> StoreError:
    """`error` is an RpcError, of either the blocking or the asyncio kind."""
    details = error.details() or error.code().name
    for text, kind, cause in CAUSES:
        if text in details.lower():
            return kind(f"{name}: {cause}")
    if error.code() == StatusCode.DEADLINE_EXCEEDED:
        return Unreachable(f"{name}: no answer in time; check the network, and that most members are up")
    if "failed to connect" in details:
        hint = f"{SCHEME}; if it wants a client certificate, {CLIENT_CERTIFICATE}" if tls else SCHEME
        return Unreachable(f"{name}: cannot connect ({details.partition('last error: ')[2]}); {hint}")
    return (Unreachable if error.code() in PASSING else StoreError)(f"{name}: {details}")
