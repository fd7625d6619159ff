"""The provider of services."""

from collections.abc import Collection

from cellmesh.dsl.values import Json
from cellmesh.executors.effects.config import EffectsConfig
from cellmesh.executors.effects.services.calls import DEFAULT, Call
from cellmesh.executors.effects.services.catalog import look_up
from cellmesh.executors.effects.services.data import Data
from cellmesh.executors.effects.services.messaging import Messaging
from cellmesh.executors.effects.services.metrics import Metrics
from cellmesh.executors.effects.services.security import secure
from cellmesh.executors.effects.services.storage import Storage
from cellmesh.executors.machine import Effect, EffectKind
from cellmesh.executors.ports import Context, Host
from cellmesh.executors.service_call import Service


def built_in_offers(effects: EffectsConfig) -> set[str]:
    """Those that a cell with this config serves from files in its home."""
    declared = {Service.DATA: set(effects.services.databases), Service.STORAGE: set(effects.services.buckets)}
    return {f"{EffectKind.SERVICE}:{service}" for service, names in declared.items() if DEFAULT not in names}


class ServiceProvider:
    def __init__(self, effects: EffectsConfig, host: Host) -> None:
        self._config = config = effects.services
        self._host = host
        self._data = Data(config.databases, host)
        self._storage = Storage(config.buckets, host)
        self._messaging = Messaging(config.webhooks, host)
        self.metrics = Metrics()
        """A collector, for the cell to add to the Prometheus registry that it serves."""

    def offers(self) -> Collection[str]:
        return [
            *map(str, Service),
            *(f"{Service.DATA}.{name}" for name in self._config.databases),
            *(f"{Service.STORAGE}.{name}" for name in self._config.buckets),
            *(f"{Service.MESSAGING}.{name}" for name in self._config.webhooks),
        ]

    async def perform(self, effect: Effect, arguments: Json, context: Context) -> object:
        service, _, target = effect.name.partition(".")
        call = Call(service, effect.op, target, arguments, context)
        match Service(service):
            case Service.DATA:
                return await self._data.perform(call)
            case Service.STORAGE:
                return await self._storage.perform(call)
            case Service.CATALOG:
                return await look_up(call, self._host)
            case Service.MESSAGING:
                return await self._messaging.perform(call)
            case Service.SECURITY:
                return await secure(call, self._host)
            case Service.METRICS:
                return self.metrics.record(call, self._host)

    async def close(self) -> None:
        await self._messaging.close()
        await self._data.close()
