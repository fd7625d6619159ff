"""An MCP server of plain functions on the official SDK: each value from `NAME` and from `NAME_annotated`."""

from datetime import UTC, date, datetime
from decimal import Decimal
from uuid import UUID

from mcp.server.mcpserver import MCPServer
from pydantic import BaseModel


class Line(BaseModel):
    price: Decimal


LINE, SENT = Line(price=Decimal("1.50")), {"price": "1.50"}
NOON = "2026-01-02T12:00:00Z"
ID = "12345678-1234-5678-1234-567812345678"
RETURNS = {
    # The annotation, the value, and the step's output without and with the annotation.
    "decimal": (Decimal, Decimal("1234.50"), "1234.50", "1234.50"),
    "small": (Decimal, Decimal("-1E-9"), "-1E-9", "-1E-9"),
    "date": (date, date(2026, 1, 2), "2026-01-02", "2026-01-02"),
    "datetime": (datetime, datetime(2026, 1, 2, 12, tzinfo=UTC), NOON, NOON),
    "uuid": (UUID, UUID(ID), ID, ID),
    "none": (None, None, None, {"result": None}),
    "model": (Line, LINE, SENT, SENT),
    "models": (list[Line], [LINE, LINE], [SENT, SENT], {"result": [SENT, SENT]}),
    "int": (int, 12, "12", {"result": 12}),
    "float": (float, 1.5, "1.5", {"result": 1.5}),
    "bool": (bool, True, "true", {"result": True}),
    "digits": (str, "10115", "10115", {"result": "10115"}),
    "empty": (str, "", "", {"result": ""}),
    "quotation": (str, '"To be"', '"To be"', {"result": '"To be"'}),
    "csv": (str, '"1","2"', '"1","2"', {"result": '"1","2"'}),
    "lines": (list[str], ["{}", "b"], "{}\nb", {"result": ["{}", "b"]}),
}


def returning(value, annotations):
    def tool():
        return value

    tool.__annotations__ = annotations
    return tool


if __name__ == "__main__":
    server = MCPServer("returns")
    for name, (annotation, value, *_) in RETURNS.items():
        server.add_tool(returning(value, {}), name)
        server.add_tool(returning(value, {"return": annotation}), f"{name}_annotated")
    server.run()
