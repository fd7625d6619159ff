"""`security`: hashes, signatures by the cell's key, and the order of clearance levels."""

import hashlib
from base64 import b64encode
from typing import Literal

from cellmesh.dsl.values import Json
from cellmesh.executors.effects.policy import rank
from cellmesh.executors.effects.services.calls import Arguments, Call, Content, canonical
from cellmesh.executors.ports import Host


class _Hash(Content, frozen=True, kw_only=True):
    algorithm: Literal["sha256", "sha384", "sha512", "sha3_256", "blake2b"] = "sha256"


class _Verify(Content, frozen=True, kw_only=True):
    key: str
    signature: bytes


class _Clearance(Arguments, frozen=True, kw_only=True):
    level: str
    required: str | None = None


async def secure(call: Call, host: Host) -> Json:
    match call.op:
        case "hash":
            asked = call.read(_Hash)
            return {
                "algorithm": asked.algorithm,
                "digest": hashlib.new(asked.algorithm, asked.data()).hexdigest(),
            }
        case "sign":
            key, signature = host.sign(_signed(call, call.read(Content)))
            return {"key": key, "signature": b64encode(signature).decode()}
        case "verify":
            claim = call.read(_Verify)
            return {"valid": await host.verify(claim.key, _signed(call, claim), claim.signature)}
        case _:
            levels = call.read(_Clearance)
            required = (
                levels.required if levels.required is not None else call.context.clearance or host.levels[0]
            )
            return {"cleared": rank(levels.level, host) >= rank(required, host), "required": required}


def _signed(call: Call, content: Content) -> bytes:
    """Tenants share the cell's key, so each signature names the one that asked for it."""
    return canonical([1, call.context.tenant, hashlib.sha256(content.data()).hexdigest()])
