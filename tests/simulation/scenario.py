"""A feature that has actors and checks of its own."""

from contextlib import nullcontext
from random import Random


class Scenario:
    """The world calls these in about this order. All of them concern its home mesh."""

    def __init__(self, world):
        self.world, self.mesh = world, world.home
        self.random = Random(f"{type(self).__name__} {world.seed}")

    def replacements(self):
        """By the name of what each replaces."""
        return {}

    def settings(self):
        """For the config of each cell."""
        return {}

    def background_tasks(self):
        return []

    async def prepare(self):
        """Once the cells have joined, and before any fault."""

    async def act(self):
        """During the storm. The seed does not end before this has."""

    def commit(self, writer, writes):
        """Just before it is applied."""

    def entry(self, body):
        """As it is committed."""

    def effect(self, step, effect, arguments, context):
        """A context that lasts as long as the effect."""
        return nullcontext()

    def unfinished(self):
        """What the healed mesh still has to do by itself, if anything."""

    async def check(self):
        """When all has ended, before the checks that every seed has."""

    async def afterwards(self):
        """After those checks."""
