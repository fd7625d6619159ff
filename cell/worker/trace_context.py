"""Making the span of an attempt the current one for OpenTelemetry, in the context that its skill runs in."""

from collections.abc import Callable
from functools import cache


def attach(traceparent: str) -> None:
    """There is no detaching, since the context ends with the call."""
    _attacher()(traceparent)


@cache
def _attacher() -> Callable[[str], object]:
    """Imported at the first traced step. The coordinator may have the library where this cell has not."""
    try:
        from opentelemetry import context
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
    except ImportError:
        return lambda _: None
    extract = TraceContextTextMapPropagator().extract
    return lambda traceparent: context.attach(extract({"traceparent": traceparent}))
