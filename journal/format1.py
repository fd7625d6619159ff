"""What format 1 wrote differently."""

from cellmesh.journal.records import Kind, Path

_OPERATOR_OUTCOMES = {"pause": Kind.PAUSE, "resume": Kind.RESUME, "stand_ins": Kind.SUBSTITUTES}


def renamed_kind(kind: Kind, path: Path, outcome: str | None) -> Kind | None:
    """Format 1 wrote three kinds as `operator` with no path, and told them apart by their outcome."""
    return _OPERATOR_OUTCOMES.get(outcome or "") if kind is Kind.OPERATOR and not path else None
