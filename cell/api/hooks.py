"""Posts from other systems, which prove themselves by HMAC and become messages or runs."""

import hashlib
import hmac
from collections.abc import Mapping

import standardwebhooks.webhooks as standard

from cellmesh.cell.api.settings import Hook
from cellmesh.cell.client import requests as q
from cellmesh.cell.client.errors import Invalid, Unauthenticated
from cellmesh.cell.client.operations import checked
from cellmesh.dsl.expr import ExpressionError
from cellmesh.dsl.model import case_text
from cellmesh.dsl.values import Json
from cellmesh.executors.effects.config import SecretError
from cellmesh.executors.effects.secrets import inject


def unsigned() -> Unauthenticated:
    """One answer for every cause, an unknown hook among them."""
    return Unauthenticated("the post is not signed, in time, with the secret of a hook of this name")


class Receiver:
    def __init__(self, name: str, hook: Hook, secrets: Mapping[str, str]) -> None:
        self.name, self.hook, self._template = name, hook, hook.template()
        self._secrets = secrets
        try:
            secret = inject(hook.secret, secrets)
            if not hook.header:
                standard.Webhook(secret)
        except KeyError as error:
            raise SecretError(f"the hook {name!r} uses the secret {error}: declare it in `secrets`") from None
        except (ValueError, standard.EmptyWebhookSecretError):
            raise SecretError(f"the `secret` of hook {name!r} must be `whsec_` followed by base64") from None

    def message_id(self, headers: Mapping[str, str], body: bytes) -> str:
        """Made of signed bytes alone, so a replayed post is a repeat. Raises `Unauthenticated`."""
        secret = inject(self.hook.secret, self._secrets)
        if self.hook.header:
            given = headers.get(self.hook.header, "").removeprefix("sha256=").lower()
            right = hmac.digest(secret.encode(), body, "sha256").hex()
            if not (given.isascii() and hmac.compare_digest(given, right)):
                raise unsigned()
            identity = body
        else:
            try:
                standard.Webhook(secret).verify(body, dict(headers), json_parse=False)
            except (standard.WebhookVerificationError, ValueError, OverflowError):
                raise unsigned() from None
            identity = headers["webhook-id"].encode()
        return f"hook:{self.name}:{hashlib.sha256(identity).hexdigest()}"

    def request(self, message_id: str, body: Json) -> q.Send | q.Start:
        """One that does nothing more when it is repeated. Raises `Invalid`."""
        if self.hook.agent is not None:
            return checked(
                q.Send(agent=self.hook.agent, message=body, id=message_id, clearance=self.hook.clearance)
            )
        try:
            given, correlation = self._template.render({"body": body})
        except ExpressionError as error:
            raise Invalid(f"the body does not fit the hook {self.name!r}: {error}", "body") from None
        start = q.Start(
            workflow=self.hook.workflow,
            input=given,
            key=f"hook:{hashlib.sha256(message_id.encode()).hexdigest()}",
            label=f"hook:{self.name}",
            anonymous=True,
            correlation=case_text(correlation) if isinstance(correlation, int | float) else correlation,
        )
        return checked(start)
