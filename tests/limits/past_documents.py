"""Files, documents, schemas, values and expressions."""

import json
import resource

import pytest

from cellmesh.cell.client import mocks
from cellmesh.cell.client.errors import Invalid
from cellmesh.dsl import (
    build,
    durations,
    faults,
    keys,
    load,
    model,
    schema_check,
    schemas,
    scope,
    values,
    yaml_text,
)
from cellmesh.dsl.data import parse_text, read_data
from cellmesh.dsl.expr import Expression, ExpressionError, limits
from cellmesh.dsl.faults import DocumentError
from cellmesh.dsl.schemas import Schema
from cellmesh.dsl.values import NotJson
from cellmesh.executors.registry import NODE_TYPES
from tests.limits import capped
from tests.limits.stated import edge, nested, stated
from tests.support.documents import document, refusal, skill

PLAIN = {"type": "parallel"}


def loaded(nodes, edges="", **metadata):
    return load.load_data(document(nodes, edges, **metadata), NODE_TYPES)


def test_the_caps_are_on():
    assert resource.getrlimit(resource.RLIMIT_CPU)[1] == capped.CPU_SECONDS
    with pytest.raises(MemoryError):
        bytes(capped.ADDRESS_SPACE)


@stated("A file", values.MAX_BYTES)
def test_file(most, tmp_path):
    def read(size):
        (tmp_path / "f.json").write_text("1".ljust(size))
        read_data(tmp_path / "f.json")

    edge(read, most, DocumentError, "larger than the limit")


@stated("Nesting of a file", values.MAX_DEPTH)
@pytest.mark.parametrize("name", ["f.json", "f.yaml"])
def test_file_depth(most, name):
    edge(lambda n: parse_text("[" * n + "]" * n, name), most, DocumentError, "deep")


@stated("Values added by YAML aliases", yaml_text.MAX_ALIASED)
def test_aliases(most):
    def read(count):
        aliases = ["*many"] * (count // 1000) + ["*one"] * (count % 1000)
        parse_text(f"[&one 1, &many {[1] * 999}, {', '.join(aliases)}]", "f.yaml")

    edge(read, most, DocumentError, "aliases expand")


@stated("Nodes of a document, with its bodies", build.MAX_NODES)
def test_nodes(most):
    assert f"more than {most:,} nodes" in str(refusal(loaded, {f"n{n}": PLAIN for n in range(most + 1)}))


@stated("Edges of a document", build.MAX_EDGES)
def test_edges(most):
    flow = document({f"{side}{n}": PLAIN for side in "ab" for n in range(501)})
    flow["edges"] = [{"from": f"a{n // 501}", "to": f"b{n % 501}"} for n in range(most + 1)]
    assert f"more than {most:,} edges" in str(refusal(load.load_text, json.dumps(flow), NODE_TYPES, "f.json"))


@stated("A node's id", keys.MAX_ID)
def test_id(most):
    edge(lambda n: loaded({"x" * n: PLAIN}), most, DocumentError, "printable characters")


@stated("Nodes reached by reads such as `nodes[key]`, summed", scope.MAX_WHOLE_READS)
def test_whole_reads(most):
    length = next(n for n in range(most) if n * (n - 1) // 2 > most)
    nodes = {f"n{n}": skill(input={"v": "${{ nodes[input.key] }}"}) for n in range(length)}
    chain = " ".join(f"n{n}>n{n + 1}" for n in range(length - 1))
    assert "computed key" in str(refusal(loaded, nodes, chain))


def including(folder, name, *others):
    nodes = {f"to{each}": {"type": "subgraph", "workflow": f"./{each}.json"} for each in others}
    (folder / f"{name}.json").write_text(json.dumps(document(nodes or {"end": PLAIN}, name=f"w{name}")))
    return folder / f"{name}.json"


@stated("Depth of included workflows", load.MAX_INCLUDE_DEPTH)
def test_include_depth(most, tmp_path):
    files = [including(tmp_path, n, *[n - 1] * bool(n)) for n in range(most + 2)]
    edge(lambda n: load.load_file(files[n], NODE_TYPES), most, DocumentError, "deep")


@stated("Files of a workflow, with those it includes", load.MAX_DOCUMENTS)
def test_included_files(most, tmp_path):
    for n in range(most):
        including(tmp_path, n)

    def read(count):
        load.load_file(including(tmp_path, "top", *range(count - 1)), NODE_TYPES)

    edge(read, most, DocumentError, "files are included")


@stated("A duration", durations.MAX_DAYS)
def test_duration(most):
    edge(lambda n: loaded({"a": skill(timeout=f"{n}d")}), most, DocumentError, "past the limit")


@stated("`concurrency.limit`", model.MAX_CONCURRENCY)
def test_concurrency(most):
    edge(lambda n: loaded({"a": PLAIN}, concurrency={"limit": n}), most, DocumentError, "limit")


@stated("Faults reported for a file", faults.MAX_FAULTS)
def test_faults(most):
    found = refusal(loaded, {f"n{n}": {"type": "skill"} for n in range(most + 1)}).faults
    assert len(found) == most + 1 and f"stopped after {most}" in str(found[-1])


@stated("A mock file", mocks.MAX_MOCK)
def test_mock_file(most, tmp_path):
    def read(size):
        (tmp_path / "m.yaml").write_text("{}".ljust(size))
        mocks.mock_file(tmp_path / "m.yaml")

    edge(read, most, Invalid, "past the limit")


@stated("Values in a schema", schema_check.MAX_VALUES)
def test_schema_size(most):
    edge(lambda n: Schema({"const": [0] * (n - 2)}), most, ValueError, "past the limit")


@stated("Nesting of a schema", schema_check.MAX_NESTING)
def test_schema_depth(most):
    edge(lambda n: Schema(json.loads('{"items":' * n + "{}" + "}" * n)), most, ValueError, "nested more")


@stated("Subschemas that apply to one value", schema_check.MAX_EXPANSION)
def test_subschemas(most):
    edge(lambda n: Schema({"allOf": [True] * (n - 1)}), most, ValueError, "subschemas")


@stated("Values added by a schema's defaults", schemas.MAX_DEFAULTS)
def test_defaults(most):
    schema = Schema({"items": {"properties": {"a": {"default": [0] * 9_999}, "b": {"default": 0}}}})
    with pytest.raises(ValueError, match="defaults add more"):
        schema.with_defaults([*({"b": 0} for _ in range(most // 10_000)), {"a": 0}])


@stated("Cost of checking a value", schema_check.BASE_STEPS)
def test_check_cost(most):
    doubling = Schema({"allOf": [{"items": {"$ref": "#"}}] * 2})
    assert "costs too much" in doubling.faults(nested(most.bit_length()))[0]


@stated("Faults reported for a value", schema_check.MAX_FAULTS)
def test_value_faults(most):
    assert len(Schema({"items": {"type": "string"}}).faults([0] * (most + 1))) == most


@stated("A value, as JSON", values.MAX_BYTES)
def test_value(most):
    edge(lambda n: values.encode("x" * (n - 2)), most, NotJson, "past the limit")


@stated("A value that a run computes", values.MAX_COMPUTED_BYTES)
def test_computed_value(most):
    edge(lambda n: Expression("[s]").evaluate({"s": "x" * (n - 4)}), most, ExpressionError, "bytes")


@stated("Nesting of a value", values.MAX_DEPTH)
def test_value_depth(most):
    edge(lambda n: values.plain(nested(n)), most, NotJson, "nested more")


@stated("An integer", values.MAX_INT_BITS)
def test_integer(most):
    edge(lambda n: values.plain(2**n - 1), most, NotJson, "bits")


@stated("Length of an expression", limits.MAX_LENGTH)
def test_expression_length(most):
    edge(lambda n: Expression(repr("a" * (n - 2))), most, ExpressionError, "longer than")


@stated("Nesting of an expression", limits.MAX_NESTING)
def test_expression_depth(most):
    edge(lambda n: Expression("(" * (n - 1) + "1" + ")" * (n - 1)), most, ExpressionError, "nested more")


@stated("Cost of an expression or a template", limits.MAX_STEPS)
def test_expression_cost(most):
    search, text = Expression("texts.exists(t, t.contains('b'))"), "a" * (most // 100 * limits.CHARS_PER_STEP)
    edge(lambda n: search.evaluate({"texts": [text] * n}), 99, ExpressionError, "cost limit")


@stated("A pattern", limits.MAX_PATTERN_LENGTH)
def test_pattern(most):
    edge(lambda n: Expression("''.matches(p)").evaluate({"p": "a" * n}), most, ExpressionError, "longer than")


@stated("A pattern, compiled", limits.MAX_PATTERN_MEMORY)
def test_compiled_pattern(most):
    instruction_bytes = 8
    with pytest.raises(ExpressionError, match="too large"):
        Expression("''.matches(p)").evaluate({"p": "a{1000}" * (most // instruction_bytes // 1000 + 1)})


@stated("Decimal places in `format`", limits.MAX_PRECISION)
def test_precision(most):
    edge(
        lambda n: Expression(f"'%.{n}f'.format([1.0])").evaluate({}), most, ExpressionError, "decimal places"
    )
