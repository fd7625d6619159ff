"""How a client speaks for a person: a proof that goes with a call, or a vote that the person signs."""

from urllib.parse import quote, unquote

from msgspec import Struct

from cellmesh.cell.client.errors import Invalid, Unproven
from cellmesh.cell.client.operations import PERSON_HEADER
from cellmesh.cell.client.requests import MAX_TAG
from cellmesh.cell.client.views import Ballot
from cellmesh.coordinator.runs import clock
from cellmesh.dsl.values import Json, NotJson, encode, plain
from cellmesh.executors.details import Scheme
from cellmesh.journal.certificates import Identity
from cellmesh.journal.proofs import BadProof, encode_record, sign_vote
from cellmesh.journal.records import Kind, Record


class Proof(Struct):
    """Shows for whom a call is made: give it to `acting_for`. Raises `Invalid` for an unprintable value."""

    scheme: Scheme
    value: str
    """For `asserted`, the person's name. For `presence`, a key."""
    expires_in: int | None = None
    """The seconds that a presence key has left. Each answer brings it up to date."""

    @staticmethod
    def presence(key: str) -> "Proof":
        """Give the proof for a `key` from `redeem_presence`."""
        return Proof(Scheme.PRESENCE, key)

    def __repr__(self) -> str:
        return f"Proof({self.scheme}, {self.value if self.scheme == Scheme.ASSERTED else '***'})"

    def __post_init__(self) -> None:
        if not (isinstance(self.value, str) and 0 < len(self.value) <= MAX_TAG and self.value.isprintable()):
            raise Invalid(f"person must be 1 to {MAX_TAG} printable characters", "person")

    def header(self) -> str:
        """Give the value of the HTTP header that carries it."""
        return f"{self.scheme} {quote(self.value, safe='')}"

    @staticmethod
    def from_header(text: str) -> "Proof":
        """Give the proof in the `text` of that header. Raises `Invalid`."""
        scheme, _, value = text.partition(" ")
        try:
            return Proof(Scheme(scheme), unquote(value, errors="strict"))
        except ValueError:
            form = "a proof scheme and its percent-encoded value, such as `asserted NAME`"
            raise Invalid(f"{PERSON_HEADER} must be {form}", PERSON_HEADER) from None


def vote_record(
    ballot: Ballot,
    voter: str,
    roles: tuple[str, ...],
    scheme: Scheme,
    vote: str,
    comment: str,
    answers: Json,
    time: int,
) -> Record:
    detail = {
        "voter": voter,
        "roles": list(roles),
        "scheme": scheme.value,
        "shown": bytes.fromhex(ballot.shown),
    }
    try:
        remarks = encode({"comment": plain(comment), "answers": plain(answers)})
    except NotJson as error:
        raise Invalid(f"answers: {error}", "answers") from None
    return Record(Kind.VOTE, time, ballot.path, ballot.attempt, vote, None, detail, remarks)


def signed_vote(ballot: Ballot, person: Identity, vote: str, comment: str, answers: Json) -> bytes:
    """The private key never leaves the client."""
    record = vote_record(
        ballot, person.name, person.certificate.roles, Scheme.SIGNATURE, vote, comment, answers, clock.now()
    )
    try:
        return encode_record(sign_vote(person, ballot.run, bytes.fromhex(ballot.intent), record))
    except BadProof as error:
        raise Unproven(f"{person.name} cannot sign a vote: {error}", "person") from None
