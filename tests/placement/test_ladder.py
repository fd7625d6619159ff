import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from cellmesh.placement.explain import reasons
from cellmesh.placement.ladder import (
    DEFAULT_LEVELS,
    HARD_RUNGS,
    Candidate,
    Requirements,
    Rung,
    choose,
    first_failed,
)

LEVELS = DEFAULT_LEVELS
SKILL = "skill:add_one"
EU = (("region", ("eu",)),)


def cell(name, **keys):
    return Candidate(name, **{"offers": frozenset({SKILL}), "slots": 4, **keys})


def names(choice):
    return [each.name for each in choice.ranked]


def subsets(*values):
    return st.frozensets(st.sampled_from(values))


needs = st.builds(
    Requirements,
    offer=st.sampled_from([None, SKILL]),
    topology=st.sampled_from([(), (), EU, (("region", ("eu", "us")),)]),
    clearance=st.sampled_from([None, None, *LEVELS]),
    gpu=st.booleans(),
    model=st.sampled_from([None, "small"]),
    data=subsets("a", "b", "c").map(sorted).map(tuple),
)
cells = st.builds(
    Candidate,
    name=st.text("abcdef", min_size=1, max_size=3),
    offers=st.sampled_from([frozenset({SKILL}), frozenset({SKILL}), frozenset()]),
    topology=st.sampled_from([{"region": "eu"}, {"region": "us"}, {}]),
    clearance=st.sampled_from(LEVELS[::-1]),
    gpu=st.booleans(),
    models=subsets("small", "large"),
    data=subsets("a", "b", "c"),
    cost=st.sampled_from([0.0, 1.0, 2.0, 1e12]),
    slots=st.integers(0, 4),
    busy=st.integers(0, 2),
)
meshes = st.lists(cells, min_size=2, max_size=8, unique_by=lambda each: each.name)

# From the weightiest down: a cell's keys when it wins the rung, and when it loses it.
DUELS = [
    (Rung.OFFER, {}, {"offers": frozenset()}),
    (Rung.TOPOLOGY, {"topology": {"region": "eu"}}, {"topology": {"region": "us"}}),
    (Rung.CLEARANCE, {"clearance": "confidential"}, {"clearance": "internal"}),
    (Rung.GPU, {"gpu": True}, {}),
    (Rung.MODEL, {"models": frozenset({"small"})}, {"models": frozenset({"large"})}),
    (Rung.DATA, {"data": frozenset("ab")}, {"data": frozenset("cxyz")}),
    (Rung.SLOTS, {"busy": 3}, {"busy": 4}),
    (Rung.COST, {"cost": 0.0}, {"cost": 1e12}),
]
DEMANDING = Requirements(SKILL, EU, "confidential", True, "small", ("a", "b", "c"))


@pytest.mark.parametrize("at", range(len(DUELS)), ids=[rung for rung, _, _ in DUELS])
@given(wins=st.lists(st.tuples(st.booleans(), st.booleans()), min_size=8, max_size=8))
def test_no_lower_rung_outweighs_a_higher_one(at, wins):
    better, worse = {}, {}
    for place, ((rung, win, lose), (first, second)) in enumerate(zip(DUELS, wins, strict=True)):
        first = first or rung in HARD_RUNGS
        if place <= at:
            first, second = (True, False) if place == at else (first, first)
        better |= win if first else lose
        worse |= win if second else lose
    choice = choose(DEMANDING, [cell("a", **worse), cell("z", **better)], LEVELS, home="a")
    deciding = DUELS[at][0]
    if deciding in HARD_RUNGS:
        assert (names(choice), choice.excluded) == (["z"], {"a": deciding})
    else:
        assert (names(choice), choice.decided_by) == (["z", "a"], deciding)


@given(needs, meshes)
def test_exactly_the_cells_that_pass_every_hard_rung_are_ranked(need, mesh):
    fit = {
        each.name
        for each in mesh
        if (need.offer is None or need.offer in each.offers)
        and all(each.topology.get(label) in values for label, values in need.topology)
        and LEVELS.index(each.clearance) >= LEVELS.index(need.clearance or "public")
    }
    choice = choose(need, mesh, LEVELS, mesh[0].name)
    assert sorted(names(choice)) == sorted(fit)
    assert set(choice.excluded) == {each.name for each in mesh} - fit


@given(needs, meshes, st.data())
def test_the_order_of_the_cells_never_matters(need, mesh, data):
    shuffled = data.draw(st.permutations(mesh))
    assert choose(need, shuffled, LEVELS, mesh[0].name) == choose(need, mesh, LEVELS, mesh[0].name)


@given(needs, meshes)
def test_a_higher_clearance_only_narrows_the_choice(need, mesh):
    fits = [set(names(choose(replace(need, clearance=level), mesh, LEVELS))) for level in LEVELS]
    assert fits[0] >= fits[1] >= fits[2] >= fits[3]


@given(needs, cells)
def test_the_reasons_agree_with_the_ladder(need, candidate):
    failed = [r.rung for r in reasons(need, candidate, LEVELS) if not r.met and r.rung in HARD_RUNGS]
    assert next(iter(failed), None) == first_failed(need, candidate, LEVELS)


@given(needs, cells)
def test_the_reasons_come_in_the_order_of_the_ladder(need, candidate):
    rungs = [reason.rung for reason in reasons(need, candidate, LEVELS)]
    assert rungs == sorted(rungs, key=[rung for rung, _, _ in DUELS].index)


def test_load_raises_the_cost():
    choice = choose(Requirements(), [cell("cheap", busy=3), cell("idle", cost=1.5)], LEVELS)
    assert (names(choice), choice.decided_by) == (["idle", "cheap"], Rung.COST)


def test_ties_go_home_and_then_by_name():
    choice = choose(Requirements(), [cell("c"), cell("b"), cell("a")], LEVELS, home="b")
    assert (names(choice), choice.decided_by) == (["b", "a", "c"], None)


@pytest.mark.parametrize(
    ("offer", "covered"),
    [("tool:pay.refund", True), ("tool:pay.a.b", True), ("tool:payroll.run", False), ("skill:pay.x", False)],
)
def test_a_servers_wildcard_covers_only_its_tools(offer, covered):
    assert cell("a", offers=frozenset({"tool:pay.*", "skill:pay.*"})).has(offer) == covered


@pytest.mark.parametrize(("held", "needed"), [("secret", "top"), ("top", "public"), ("top", "top")])
def test_a_level_that_the_mesh_does_not_list_fits_nowhere(held, needed):
    assert first_failed(Requirements(clearance=needed), cell("a", clearance=held), LEVELS) is Rung.CLEARANCE


def test_the_summary_counts_by_rung():
    mesh = [*(cell(name, topology={"region": "eu"}) for name in "ab"), *map(cell, "cde")]
    choice = choose(Requirements(SKILL, EU, "secret"), mesh, LEVELS)
    assert choice.summary() == "0 of 5 cells fit: 3 topology, 2 clearance"


@pytest.mark.parametrize(
    ("offer", "said"),
    [
        ("skill:add_two", "1 without the skill 'add_two'. Register the skill 'add_two' with @cellmesh.skill"),
        ("tool:pay.refund", "Declare the tool 'pay.refund' in the config file"),
        ("model:small", "Declare the model 'small'"),
        ("service:data", "Declare the service 'data'"),
    ],
)
def test_the_summary_says_how_to_supply_what_no_cell_has(offer, said):
    assert said in choose(Requirements(offer), [cell("a")], LEVELS).summary()


def test_reasons_go_on_past_the_first_failure():
    candidate = cell("a", topology={"region": "us"}, gpu=True, data=frozenset("a"), cost=2, busy=1)
    assert [(r.met, r.text) for r in reasons(DEMANDING, candidate, LEVELS)] == [
        (True, "has the skill 'add_one'"),
        (False, "has region=us, needs eu"),
        (False, "is cleared for public, needs confidential"),
        (True, "has a GPU"),
        (False, "does not serve small"),
        (False, "holds 1 of 3 data sets, lacks b, c"),
        (True, "1 of 4 slots busy"),
        (True, "costs 2, or 2.5 at its present load"),
    ]
