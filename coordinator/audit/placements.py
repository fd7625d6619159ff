"""Whether the cells that coordinated a run and ran its steps were certified to."""

from cellmesh.coordinator.audit.deadlines import GRACE
from cellmesh.coordinator.audit.findings import Rule
from cellmesh.coordinator.core.reports import wrong_code
from cellmesh.journal.certificates import Certificate, Purpose, Trust
from cellmesh.journal.reader import Entry, Invalid
from cellmesh.journal.records import Kind, Path, path_text
from cellmesh.placement.ladder import Candidate, Requirements, Rung, first_failed


class Placements:
    def __init__(self, trust: Trust, coordinating: Requirements) -> None:
        self._trust, self._coordinating = trust, coordinating
        self._migrated = False
        self._open: dict[Path, tuple[str, list[Requirements]]] = {}

    def coordinator(self, entry: Entry) -> None:
        if objection := _shortfall(self._coordinating, entry.signer):
            raise Invalid(
                entry.seq,
                Rule.COORDINATOR,
                f"{entry.coordinator!r} may not coordinate this run: {objection}",
            )

    def migrated(self, coordinating: Requirements) -> None:
        """A coordinator that no longer fits may finish what it has in hand, but places nothing more."""
        self._coordinating, self._migrated = coordinating, True

    def placed(self, entry: Entry, cell: str, needs: list[Requirements]) -> None:
        """There is more than one need only where redaction leaves it open which node a path means."""
        self._open[entry.path] = cell, needs
        if self._migrated:
            self.coordinator(entry)
        if entry.record.objects:
            certificate = self._trust.check(entry.record.objects[0])
        elif cell == entry.coordinator:
            certificate = entry.signer
        else:
            raise Invalid(entry.seq, Rule.PLACEMENT, f"it does not pin the certificate of {cell!r}")
        # A coordinator learns a moment late that a peer's certificate has run out.
        time = entry.time if certificate.valid_at(entry.time) else entry.time - GRACE
        if objection := certificate.objection(Purpose.CELL, cell, time):
            raise Invalid(entry.seq, Rule.PLACEMENT, objection)
        self._fit(entry, certificate, cell, needs)

    def reported(self, entry: Entry) -> None:
        """A name may have several certificates, so the one that signed the result has to fit as well."""
        if (assignment := self._open.pop(entry.path, None)) is None:
            return
        if entry.cell != assignment[0]:
            raise Invalid(
                entry.seq, Rule.PLACEMENT, f"the step was placed on {assignment[0]!r}, not {entry.cell!r}"
            )
        objections = [wrong_code(entry, need.code) for need in assignment[1]]
        if objections and all(objections):
            raise Invalid(entry.seq, Rule.CODE, f"{path_text(entry.path)!r} ran other code: {objections[0]}")
        if entry.prover is not None or entry.kind is Kind.COMPLETED:
            self._fit(entry, entry.prover or entry.signer, *assignment)

    def _fit(self, entry: Entry, certificate: Certificate, cell: str, needs: list[Requirements]) -> None:
        objections = [_shortfall(need, certificate) for need in needs]
        if all(objections):
            raise Invalid(
                entry.seq,
                Rule.PLACEMENT,
                f"{path_text(entry.path)!r} may not run on {cell!r}: {objections[0]}",
            )


def _shortfall(need: Requirements, certificate: Certificate) -> str | None:
    """What a cell offers, and every preference, is its own word: only the hard rungs are certified."""
    cell = Candidate(certificate.name, topology=certificate.topology, clearance=certificate.clearance)
    rung = first_failed(Requirements(None, need.topology, need.clearance), cell, certificate.levels)
    if rung is Rung.TOPOLOGY:
        wanted = ", ".join(f"{label}={' or '.join(values)}" for label, values in need.topology)
        held = ", ".join(f"{label}={value}" for label, value in cell.topology.items()) or "no labels"
        return f"it needs {wanted}, and the cell is certified for {held}"
    if rung is Rung.CLEARANCE:
        return f"it needs the clearance {need.clearance!r}, and the cell has {cell.clearance!r}"
    return None
