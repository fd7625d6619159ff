import contextlib
import itertools
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cellmesh.dsl.expr import Expression, ExpressionError, Template, evaluate
from cellmesh.dsl.expr.functions import _OVERLOADS
from cellmesh.dsl.expr.interpreter import prepare
from cellmesh.dsl.expr.limits import MAX_LENGTH, MAX_NESTING, Scope
from cellmesh.dsl.expr.operators import BINARY
from cellmesh.dsl.expr.parser import parse
from cellmesh.dsl.values import MAX_DEPTH, plain

SEEDED = settings(max_examples=150, derandomize=True, deadline=None, database=None)
EDGES = {
    "huge": 2**4000,
    "least": -(2**63),
    "text": "é%s,1",
    "xs": [1, "a", None, [2.5]],
    "m": {"k": {"k": 1}},
}
SAMPLES = {
    "NoneType": ["null"],
    "bool": ["true"],
    "int": ["0", "-1", "2", "huge", "-1 * 1", "least", "9223372036854775807"],
    "UInt": ["0u", "18446744073709551615u"],
    "float": ["-0.0", "1.5", "1e308", "(0.0/0.0)", "(-1.0/0.0)"],
    "str": [
        "''",
        "text",
        "'%.99e%d%x'",
        "'+23:59'",
        "'Asia/Tokyo'",
        "'('",
        "'9999-12-31T23:59:60+99:00'",
        "'.h'",
    ],
    "bytes": ["b''", "b'\\xff'"],
    "list": ["[]", "xs", "[huge, 0.5, huge]", "[optional.none()]", "[b'a', b'']"],
    "dict": ["{}", "m", "{true: 1, 2: int}"],
    "Timestamp": ["timestamp(253402300799)", "timestamp(-62135596800)"],
    "Duration": ["duration('-2562047h')"],
    "Maybe": ["optional.none()", "m.?k"],
    "Type": ["int"],
}
ATOMS = [atom for atoms in SAMPLES.values() for atom in atoms]
FORMS = [
    *[f"(@ {sign} @)" for sign in [*BINARY, "&&", "||"]],
    *[
        "-(@)",
        "!(@)",
        "(@ ? @ : @)",
        "[@, ?@]",
        "{@: @}",
        "(@)[@]",
        "(@)[?@]",
        "(@).k",
        "has((@).k)",
        "(@).orValue(@)",
    ],
    *[
        f"(@).{name}(text, @)"
        for name in ("all", "exists_one", "map", "filter", "sortBy", "optMap", "optFlatMap")
    ],
    *["(@).transformMap(text, xs, @)", "'%s'.format([@])", "[@, @].distinct()", "math.least(@, @)"],
]


def filled(form, parts):
    return "".join(
        piece + part for piece, part in zip(form.split("@"), [*parts[: form.count("@")], ""], strict=True)
    )


expressions = st.recursive(
    st.sampled_from(ATOMS),
    lambda inner: st.builds(filled, st.sampled_from(FORMS), st.tuples(inner, inner, inner)),
    max_leaves=12,
)


def gives_json_or_refuses(source):
    with contextlib.suppress(ExpressionError):
        value = evaluate(source, EDGES)
        assert repr(plain(value)) == repr(value)


@SEEDED
@given(expressions)
def test_any_expression_gives_json_or_an_expression_error(source):
    gives_json_or_refuses(source)


@SEEDED
@given(
    st.lists(
        st.sampled_from([*"()[]{}.,?:'\"\\`-!\n\ud800", "${{", "}}", "has", "0x", "1e", "r", "b", "xs"])
        | st.text()
    )
)
def test_any_text_gives_json_or_an_expression_error(pieces):
    gives_json_or_refuses("".join(pieces))
    with contextlib.suppress(ExpressionError):
        plain(Template(["".join(pieces)]).render(EDGES))


def test_every_function_and_operator_takes_the_edge_values_of_its_types():
    for name, overloads in _OVERLOADS.items():
        for signature in overloads:
            for first, *rest in itertools.product(*[SAMPLES[kind.__name__] for kind in signature] or [[""]]):
                method = name.startswith(".")
                gives_json_or_refuses(
                    f"({first}){name}({','.join(rest)})" if method else f"{name}({','.join([first, *rest])})"
                )
    for sign, left, right in itertools.product(["+", "/", "%", "<", "==", "in"], ATOMS[::2], ATOMS[1::2]):
        gives_json_or_refuses(f"{left} {sign} {right}")


GROWERS = [
    "v + v",
    "[v, v]",
    "{'a': v, 'b': v}",
    "v.replace('', v)",
    "v.split('').join(v)",
    "v.map(x, v).flatten()",
    "'%s%s'.format([v, v])",
    "strings.quote(v)",
    "base64.encode(bytes(v))",
    "[v, v].join()",
]
USERS = ["v == v", "[v, v].distinct()", "'%s'.format([v])", "v in [v]", "[v].flatten(99)", "[v, v].sort()"]


@settings(SEEDED, max_examples=60)
@given(
    st.sampled_from(["'\"\"'", "[1, 2]"]),
    st.lists(st.sampled_from(GROWERS), min_size=1, max_size=2),
    st.sampled_from(USERS),
)
def test_growth_ends_at_the_budget_with_memory_in_proportion(seed, growers, user):
    source = user
    for grower in growers * 25:
        source = f"cel.bind(v, {grower}, {source})"
    code = prepare(parse(f"cel.bind(v, {seed}, {source})")[0])
    tracemalloc.start()
    try:
        with contextlib.suppress(ExpressionError):
            code(Scope({}, steps=20_000))
        assert tracemalloc.get_traced_memory()[1] < 2_000_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "work",
    [
        "s + s",
        "s == t",
        "s < t",
        "s in m",
        "m[?s]",
        "{s: 1}",
        "s.contains('b')",
        "s.matches('b')",
        "s.trim()",
        "bytes(s)",
        "xs + xs",
        "xs == xs",
        "'a' in xs",
        "-1 in xs",
        "xs.sort()",
        "xs.reverse()",
        "math.least(xs)",
        "xs.map(x, x)",
    ],
)
@pytest.mark.parametrize("guard", ["[@].size() > 0 || true", "[0, 1].exists(i, i == 1 || [@] == [])"])
def test_work_is_charged_by_size_and_the_limit_is_never_absorbed(work, guard):
    code = prepare(parse(guard.replace("@", work))[0])

    def run(size):
        return code(Scope({"s": "a" * size, "t": "a" * size, "xs": [0] * size, "m": {}}, steps=2_000))

    assert run(10) is True
    with pytest.raises(ExpressionError, match="cost limit"):
        run(50_000)


def test_a_result_that_shares_its_parts_is_refused():
    with pytest.raises(ExpressionError, match="bytes as JSON"):
        evaluate("[1]" + ".map(x, [x, x])" * 40)


def test_escapes_count_towards_the_size_of_a_result():
    with pytest.raises(ExpressionError, match="bytes as JSON"):
        evaluate("[s, s, s, s, s, s, s, s]", {"s": "\0" * 3_000_000})


def test_a_result_cannot_be_nested_deeper_than_any_other_value():
    deep = []
    for _ in range(MAX_DEPTH - 2):
        deep = [deep]
    assert Expression("[d]").evaluate({"d": deep}) == [deep]
    with pytest.raises(ExpressionError, match="nested"):
        Expression("[d, [d]]").evaluate({"d": deep})


@pytest.mark.parametrize(
    ("before", "after"),
    [("(", ")"), ("[", "]"), ("dyn(", ")"), ("-", ""), ("", ".size().dyn()"), ("true ? 1 : ", "")],
)
def test_nesting_is_limited(before, after):
    with pytest.raises(ExpressionError, match=f"nested more than {MAX_NESTING}"):
        Expression(before * 5_000 + "1" + after * 5_000)


def test_the_deepest_expression_allowed_runs():
    assert evaluate("dyn(" * (MAX_NESTING - 1) + "1" + ")" * (MAX_NESTING - 1)) == 1


def test_length_is_limited():
    with pytest.raises(ExpressionError, match="longer than"):
        Expression(f"'{'a' * MAX_LENGTH}'")


def test_real_work_fits():
    rows = [{"id": number, "tag": f"row-{number}"} for number in range(100_000)]
    source = "rows.filter(r, r.id % 2 == 0 && r.tag.startsWith('row')).map(r, {'id': r.id * 2})"
    assert len(Expression(source).evaluate({"rows": rows})) == 50_000
    assert Expression("rows.all(r, r.tag.matches('^row-[0-9]+$'))").test({"rows": rows})
    nodes = {f"task {number:060}": number for number in range(2_000)}
    reads = [f'nodes["{name}"]' for name in nodes]
    assert evaluate(f"[{', '.join(reads)}]", {"nodes": nodes}) == list(range(2_000))
    assert evaluate(" + ".join(reads), {"nodes": nodes}) == sum(range(2_000))
