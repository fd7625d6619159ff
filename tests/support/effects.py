"""Providers built from a config, as a cell builds them, and a way to call them without a run."""

from contextlib import asynccontextmanager
from threading import Event

import msgspec
from nacl.exceptions import BadSignatureError
from nacl.signing import SigningKey

from cellmesh.dsl.values import plain
from cellmesh.executors.effects.config import EffectsConfig, load_secrets
from cellmesh.executors.effects.providers import providers
from cellmesh.executors.machine import Effect, EffectKind
from cellmesh.executors.ports import Context
from cellmesh.journal.encryption import Cipher

EVERYONE = [{"tenants": ["*"]}]


class _OneKey(Cipher):
    async def decrypt(self, name, data):
        return super().decrypt(name, data)


class Bench:
    """The `Host` of the providers, and their caller."""

    levels = ("public", "internal", "confidential", "secret")

    def __init__(self, folder, config):
        self.folder = folder
        self.store_file = folder / "store.sqlite"
        self.secrets = load_secrets(config)
        self.sent = []
        self.listed = {}
        self.key = SigningKey.generate()
        self.providers = providers(config, self)

    async def service_folder(self):
        return self.folder / "services"

    async def cipher(self, run):
        return _OneKey(bytes(32))

    async def send(self, tenant, agent, message, message_id, context):
        self.sent.append((tenant, agent, message, message_id))

    async def catalog(self, context, kind):
        return self.listed.get((context.tenant, kind), [])

    def sign(self, data):
        return "key-1", self.key.sign(data).signature

    async def verify(self, key, data, signature):
        try:
            return key == "key-1" and self.key.verify_key.verify(data, signature) == data
        except BadSignatureError:
            return False

    async def perform(self, effect, arguments, **changes):
        fields = {"run": "run-1", "node": "step", "attempt": 1, "cell": "here", "effect_key": "run-1/step"}
        fields |= {"tenant": "acme", "workflow": "refund", "clearance": None} | changes
        context = Context(**fields, secrets=self.secrets, cancelled=Event())
        return plain(await self.providers[effect.kind].perform(effect, arguments, context))

    def tool(self, name, arguments, op="", **changes):
        return self.perform(Effect(EffectKind.TOOL, name, op), arguments, **changes)

    def service(self, name, op, arguments, **changes):
        return self.perform(Effect(EffectKind.SERVICE, name, op), arguments, **changes)


@asynccontextmanager
async def bench(folder, **config):
    made = Bench(folder, msgspec.convert(config, EffectsConfig).brought_by("acme"))
    try:
        yield made
    finally:
        for provider in made.providers.values():
            await provider.close()
