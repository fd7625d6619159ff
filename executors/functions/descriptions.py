"""What a process that hosts skills tells others about them."""

from collections.abc import Collection, Iterable

from msgspec import Struct

from cellmesh.dsl.code import Code


class SkillError(Exception):
    """Skills cannot be loaded, two of them clash, or a lifespan cannot be opened."""


class Parameters(Struct, frozen=True, omit_defaults=True):
    """The names of the arguments that a skill takes."""

    required: tuple[str, ...] = ()
    optional: tuple[str, ...] = ()
    others: bool = False
    """Whether it takes any other name too."""

    def objection(self, given: Collection[str]) -> str | None:
        """What is wrong with a call that gives these names, as words to follow the skill's name."""
        if tuple(given) == self.required:
            return None
        missing = [name for name in self.required if name not in given]
        known = self.required + self.optional
        unknown = [] if self.others else [name for name in given if name not in known]
        if not missing and not unknown:
            return None
        from cellmesh.dsl.faults import choices, quoted

        faults = []
        if unknown:
            hint = choices(unknown[0], known) or "it takes none"
            faults.append(f"has no argument {quoted(unknown[0])} ({hint})")
        if missing:
            faults.append(f"needs the argument{'s' * (len(missing) > 1)} {', '.join(map(repr, missing))}")
        return ", and ".join(faults)


class Description(Struct, frozen=True, kw_only=True):
    name: str
    origin: str
    """Where it is defined, for messages."""
    parameters: Parameters
    code: Code
    is_async: bool = False
    process: bool = False
    """Each of its steps gets a process of its own."""


def merged(*groups: Iterable[Description]) -> dict[str, Description]:
    """The skills of several hosts by name. Raises `SkillError` if two share one."""
    found: dict[str, Description] = {}
    for group in groups:
        for each in group:
            if each.name in found:
                raise SkillError(
                    f"two skills are named {each.name!r}, in {found[each.name].origin} and in {each.origin}: "
                    "rename one with @cellmesh.skill(name=...)"
                )
            found[each.name] = each
    return found
