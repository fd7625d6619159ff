"""Skills, tools and models that do what their input says, and tell the referee that they began."""

import asyncio
import json
from contextlib import ExitStack

from cellmesh.executors.effects.providers import providers
from cellmesh.executors.machine import EffectKind
from cellmesh.executors.ports import Output, Rejected, ReplyText, Transient, Uncertain, Used
from cellmesh.executors.tool import DESCRIBE
from cellmesh.executors.usage import Spent
from cellmesh.journal.chain import SPILL_SIZE
from cellmesh.journal.store.contract import Unavailable
from tests.simulation.loop import PROCESS

KILLED = "killed"


def scripted_skills(world):
    return _Scripted(world, [], _act)


def scripted_providers(world, config, host):
    services = providers(config, host)[EffectKind.SERVICE]
    data = ["data"] if "databases" in world.features and PROCESS.get().mesh is world.home else []
    return {
        EffectKind.TOOL: _Scripted(world, ["desk.*"], _act),
        EffectKind.MODEL: _Scripted(world, ["scripted"], _converse),
        EffectKind.SERVICE: _Scripted(world, ["messaging", *data], lambda *call: _serve(services, *call)),
    }


class _Scripted:
    def __init__(self, world, names, answer):
        self._world, self._names, self._answer = world, names, answer

    def offers(self):
        return self._names

    async def perform(self, effect, arguments, context):
        mesh = PROCESS.get().mesh
        mesh.referee.effect_began(PROCESS.get(), context, arguments)
        with ExitStack() as watching:
            if (step := mesh.referee.current_step()) is not None:
                for scenario in mesh.scenarios:
                    watching.enter_context(scenario.effect(step, effect, arguments, context))
            return await self._perform(effect, arguments, context)

    async def _perform(self, effect, arguments, context):
        world = self._world
        world.weather.at_a_bad_moment(PROCESS.get())
        if context.last_heartbeat not in (None, context.effect_key):
            world.fail(f"{context.node} of {context.run} was given the heartbeat of another step")
        if effect.kind is EffectKind.SKILL and world.random.random() < 0.2:
            context.heartbeat(context.effect_key)
            context.send(Output("stdout", "at work\n"))
        if effect.kind is EffectKind.MODEL:
            context.send(ReplyText("thinking aloud"))
        try:
            hangs = arguments.get("hangs") and context.attempt == 1
            await asyncio.sleep(4 if hangs else world.weather.spread(0.002, 4 * world.weather.pace))
        except asyncio.CancelledError as error:
            if KILLED in error.args or world.random.random() < 0.7:
                raise
            await asyncio.sleep(world.weather.spread(0.1, 5))  # As a thread, which cannot be interrupted.
        return await self._answer(effect, arguments, context)

    async def close(self):
        pass


async def _act(effect, arguments, context):
    if effect.op == DESCRIBE:
        return {"description": "", "parameters": {"type": "object"}}
    match arguments.get("script"):
        case "reject":
            raise Rejected("it never works")
        case "stumble" if context.attempt == 1:
            raise Transient("it works the second time")
        case "doubt" if context.attempt == 1:
            raise Uncertain("it may have worked")
    return {**arguments, "node": context.node, "filler": "x" * (SPILL_SIZE + 1) * arguments.get("large", 0)}


async def _converse(effect, arguments, context):
    """Its first turn calls all that it is offered, with the prompt among the arguments."""
    first, *later = arguments["messages"]
    offered = [] if later else [each["function"]["name"] for each in arguments.get("tools", ())]
    context.send(Used(Spent(effect.name, 2, 1, cost="0.000003", prices=("1", "1", "1"))))
    given = json.dumps({"asked": first["content"]})
    calls = [{"id": name, "name": name, "arguments": given} for name in offered]
    return {"text": str(len(arguments["messages"])), "calls": calls, "input_tokens": 2, "output_tokens": 1}


async def _serve(services, effect, arguments, context):
    """Messaging is the real service. It is asked again through an outage, so that a document stays steady."""
    if effect.name == "data":
        return {"changed": 1}
    while True:
        try:
            await services.perform(effect, arguments, context)
        except Unavailable:
            await asyncio.sleep(1)
        else:
            return "sent"
