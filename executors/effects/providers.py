"""The providers that a cell's config gives it. None imports a heavy library until it performs an effect."""

from cellmesh.executors.effects.config import EffectsConfig
from cellmesh.executors.effects.models import Models
from cellmesh.executors.effects.services.provider import ServiceProvider
from cellmesh.executors.effects.tools import Tools
from cellmesh.executors.machine import EffectKind
from cellmesh.executors.ports import Host, Provider


def providers(config: EffectsConfig, host: Host) -> dict[EffectKind, Provider]:
    return {
        EffectKind.TOOL: Tools(config.tools, host),
        EffectKind.MODEL: Models(config.models, host),
        EffectKind.SERVICE: ServiceProvider(config, host),
    }
