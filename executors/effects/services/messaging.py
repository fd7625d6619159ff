"""`messaging`: a message to one of the tenant's inboxes, or a webhook signed as Standard Webhooks says."""

import hashlib
import re
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Annotated

from msgspec import Meta

from cellmesh.dsl.values import Json, encode
from cellmesh.executors.effects.config import Webhook
from cellmesh.executors.effects.http import Http, trace_context
from cellmesh.executors.effects.policy import Policy
from cellmesh.executors.effects.secrets import inject, inject_url
from cellmesh.executors.effects.services.calls import Arguments, Call
from cellmesh.executors.ports import Host, Rejected

_SECRET = re.compile(r"(?:whsec_)?(?=.)(?:[A-Za-z0-9+/]{4})*(?:[A-Za-z0-9+/]{2,3}={0,2})?")
"""The library skips what is not base64, and would sign with a key that no receiver has."""


class _Send(Arguments, frozen=True, kw_only=True):
    agent: Annotated[str, Meta(min_length=1, max_length=255)]
    message: Json
    id: Annotated[str, Meta(min_length=1, max_length=128)] | None = None


class Messaging:
    def __init__(self, webhooks: Mapping[str, Webhook], host: Host) -> None:
        self._host = host
        self._policy = Policy("services.webhooks", webhooks, host)
        self._http = Http(host.secrets)

    async def perform(self, call: Call) -> Json:
        # The same for every attempt, so that the receiver can drop a repeat.
        message_id = f"msg_{hashlib.sha256(call.context.effect_key.encode()).hexdigest()[:32]}"
        if call.op == "webhook":
            return await self._post(call, message_id)
        send = call.read(_Send)
        await self._host.send(
            call.context.tenant, send.agent, send.message, send.id or message_id, call.context
        )
        return {"id": send.id or message_id}

    async def _post(self, call: Call, message_id: str) -> Json:
        import standardwebhooks.webhooks as standard
        from yarl import URL

        webhook = self._policy.check(call.target, call.context)
        what, secrets = f"webhook {call.target!r}", self._host.secrets
        if not _SECRET.fullmatch(secret := inject(webhook.secret, secrets)):
            raise Rejected(f"the `secret` of {what} must be `whsec_` followed by base64")
        body, now = encode(call.arguments), datetime.now(UTC)
        headers = {
            "webhook-id": message_id,
            "webhook-timestamp": str(int(now.timestamp())),
            "webhook-signature": standard.Webhook(secret).sign(message_id, now, body.decode()),
        } | trace_context(call.context)
        url = URL(inject_url(webhook.url, secrets))
        answer = await self._http.request(
            what, "POST", url, headers=headers, body=body, seconds=webhook.timeout_seconds
        )
        return {"id": message_id, "status": answer.status}

    async def close(self) -> None:
        await self._http.close()
