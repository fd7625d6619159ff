import pytest

from cellmesh.dsl.expr import ExpressionError, Template, Timestamp

NAMES = {"n": 2, "s": "é", "m": {"a": [1, None]}, "sly": "${{ n }}", "now": Timestamp.from_millis(0)}


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("${{ n }}", 2),
        ("  ${{ m }}\r\n", {"a": [1, None]}),
        ("${{n}}${{n}}", "22"),
        ("${{ s }}: ${{ m }} ${{ n > 1 }} at ${{ now }}", 'é: {"a":[1,null]} true at 1970-01-01T00:00:00Z'),
        ("${{ '}}' }} and ${{ {'a': {'b': 1}}}}}", '}} and {"a":{"b":1}}}'),
        ("${{ '${{' }} n }}", "${{ n }}"),
        ({"${{ n }}": ["${{ n + 1 }}", 1, {"k": "plain"}]}, {"${{ n }}": [3, 1, {"k": "plain"}]}),
        (["${{ sly }}", "<${{ sly }}>"], ["${{ n }}", "<${{ n }}>"]),
        ({"at": "${{ now }}"}, {"at": "1970-01-01T00:00:00Z"}),
        (["${{ now }}", "${{ 1u }}"], ["1970-01-01T00:00:00Z", 1]),
    ],
)
def test_render(value, expected):
    template = Template(value)
    assert template.render(NAMES) == expected
    assert template.source == value
    assert not template.constant


def test_a_value_with_no_expression_is_constant():
    template = Template({"a": ["$ {{ n }}", None]})
    assert template.constant
    assert template.render({}) == {"a": ["$ {{ n }}", None]}


def test_a_selection_is_not_copied():
    assert Template({"x": "${{ m.a }}"}).render(NAMES)["x"] is NAMES["m"]["a"]
    assert Template(["${{ m.a }}", "${{ n }}"]).render(NAMES)[0] is NAMES["m"]["a"]


def test_references_are_gathered_with_offsets_in_their_strings():
    template = Template({"a": "id ${{ nodes.a }}", "b": ["${{ f(input) }}"]})
    assert [(read.name, read.key, read.offset) for read in template.reads] == [
        ("nodes", "a", 7),
        ("input", None, 6),
    ]
    assert [call.name for call in template.unknown_functions] == ["f"]


def test_an_unclosed_expression_is_refused():
    with pytest.raises(ExpressionError, match="not closed") as raised:
        Template("ab ${{ n }")
    assert raised.value.offset == 3


def test_the_expressions_of_a_template_share_one_budget():
    costly = "${{ size(lists.range(1000000)) }}"
    assert Template([costly]).render({}) == [1_000_000]
    with pytest.raises(ExpressionError, match="cost limit"):
        Template([costly] * 5).render({})


@pytest.mark.parametrize("value", [["${{ big }}"] * 70, "${{ big }}" * 70])
def test_repeating_a_large_value_is_refused(value):
    with pytest.raises(ExpressionError, match="limit"):
        Template(value).render({"big": "x" * 1_000_000})
