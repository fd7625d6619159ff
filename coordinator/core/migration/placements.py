"""No step, and no data that a run holds, may reach a cell under the new document that it could not before."""

from collections.abc import Iterator
from functools import lru_cache

from cellmesh.coordinator.core.migration.documents import heirs, indexed
from cellmesh.coordinator.plans import Plan
from cellmesh.dsl.faults import quoted
from cellmesh.placement.ladder import Requirements, looser
from cellmesh.placement.needs import Needs


@lru_cache(16)
def objections(old: Plan, new: Plan, is_child: bool) -> tuple[str, ...]:
    """They follow from the two documents alone."""
    before, after, levels = old.needs.coordinator, new.needs.coordinator, old.levels
    found = list(new.faults)
    if how := looser(after, before, levels):
        found.append(f"placement would loosen: the run needs {how}, so keep that in `metadata.placement`")
    elif how := looser(new.needs.input, old.needs.input, levels):
        found.append(f"placement would loosen: the input needs {how}, so keep that in `metadata.placement`")
    elif looser(Requirements(clearance=before.clearance), Requirements(clearance=after.clearance), levels):
        found.append(
            f"the new document needs the clearance {after.clearance!r}, and the run's data is encrypted to a "
            "lower one: cancel the run, and rerun it with --document"
        )
    elif is_child and new.needs.gives_more_than(old.needs):
        found.append("the run would give its parent data of a higher level than the parent expects from it")
    return (*found, *([] if found else _steps(old.needs, new.needs, levels, set())))


def _steps(old: Needs, new: Needs, levels: tuple[str, ...], seen: set[object]) -> Iterator[str]:
    before, after = indexed(old.workflow), indexed(new.workflow)
    for address, node in old.workflow.by_address.items():
        counterpart = after.node(address)
        for heir in [counterpart] if counterpart else heirs(before, node, after):
            title = after.title(heir) + ("" if counterpart else f", in place of {before.title(node)},")
            if how := looser(new.step(heir, None), old.step(node, None), levels):
                yield f"placement would loosen: {title} would no longer need {how}"
            elif counterpart and (how := looser(new.output(heir), old.output(node), levels)):
                yield f"placement would loosen: the output of {title} would no longer need {how}"
            for was, now in zip(old.of_children(node), new.of_children(heir), strict=False):
                key = was.workflow, now.workflow, old.step(node, None), new.step(heir, None)
                if was.workflow.digest != now.workflow.digest and key not in seen:
                    seen.add(key)
                    name = quoted(now.workflow.name)
                    yield from (f"{each}, in {name}" for each in _steps(was, now, levels, seen))


def variable_objections(old: Plan, new: Plan, held: list[str]) -> Iterator[str]:
    for name in held:
        if how := looser(new.needs.variable(name), old.needs.variable(name), old.levels):
            yield f"placement would loosen: the variable {quoted(name)} would no longer need {how}"
