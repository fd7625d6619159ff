"""Time to parse and render a typical template, and for hostile expressions to reach the cost limit."""

import time
import timeit

from cellmesh.dsl.expr import Expression, ExpressionError, Template

TEMPLATE = {"x": "${{ nodes.n41 }}"}
NAMES = {"nodes": {"n41": 1}, "xs": list(range(3_000)), "s": "ab" * 50_000}
HOSTILE = [
    "true",
    "x + y >= 0",
    "x / 0 == 1",
    "nodes.gone",
    "size([x, {'k': y}]) > 0",
    "!(-1 in xs)",
    "xs == xs",
    "size(xs.distinct()) > 0",
    "size('%s'.format([xs])) > 0",
    "!s.matches('a[ab]{20}c')",
    "!'a'.matches(string(x * 3000 + y) + '.{900}')",
    "timestamp(x).getHours('Asia/Tokyo') >= 0",
    "duration('1h2m3s') > duration('1s')",
]


def microseconds(work: timeit.Timer) -> float:
    return min(work.repeat(repeat=15, number=1_000)) * 1_000


def main() -> None:
    template = Template(TEMPLATE)
    print(f"parse   {microseconds(timeit.Timer(lambda: Template(TEMPLATE))):5.1f} µs")
    print(f"render  {microseconds(timeit.Timer(lambda: template.render(NAMES))):5.1f} µs")
    for body in HOSTILE:
        started = time.process_time()
        try:
            Expression(f"xs.all(x, xs.all(y, {body}))").evaluate(NAMES)
        except ExpressionError as error:
            print(f"{time.process_time() - started:5.2f} s of CPU  {body:48} {str(error)[:37]}")


if __name__ == "__main__":
    main()
