"""An export's ledger and admin records by docs/journal-format.md, without cellmesh. It passes over runs."""

import base64
from collections import defaultdict
from hashlib import sha256

import cbor2
from nacl.exceptions import BadSignatureError
from nacl.signing import VerifyKey

ROOT_ACTS = "set_retention place_hold lift_hold enroll rotate_key revoke destroy_keys upgrade adopt"
REVOCATION, CERTIFICATE, CHECKPOINT, LEAF, ADMIN = 0, 1, 2, 3, 6


def verifies(public, message, signature):
    try:
        return bool(VerifyKey(public).verify(message, signature))
    except BadSignatureError:
        return False


def signs(public, label, signed):
    return verifies(public, b"cellmesh %s 1\0" % label + signed[:-64], signed[-64:])


def body(signed):
    return cbor2.loads(signed[:-64])


def tree_root(hashes):
    if len(hashes) < 2:
        return hashes[0] if hashes else sha256().digest()
    half = 1 << (len(hashes) - 1).bit_length() - 1
    return sha256(b"\1" + tree_root(hashes[:half]) + tree_root(hashes[half:])).digest()


def parts_of(export):
    parts, at = defaultdict(list), len(b"cellmesh export 2\n")
    while at < len(export):
        end = at + 5 + int.from_bytes(export[at + 1 : at + 5])
        parts[export[at]].append(export[at + 5 : end])
        at = end
    return parts


class Mesh:
    def __init__(self, root_file, revocations):
        self.roots = [body(base64.b64decode(text)) for text in root_file.split("cellmesh-root-1")[1:]]
        self.id, self.levels, self.places = self.roots[0]["mesh"], self.roots[0]["levels"], {}
        for signed in revocations:
            key, place = body(signed)["public"], body(signed)["place"]
            if any(signs(root["public"], b"revocation", signed) for root in self.roots):
                self.places[key] = min(place, self.places.get(key, place))

    def stands(self, public, leaf):
        return leaf < self.places.get(public, leaf + 1)

    def root_signs(self, label, signed, leaf):
        keys = (root["public"] for root in self.roots)
        return any(self.stands(key, leaf) and signs(key, label, signed) for key in keys)

    def certified(self, certificate, purpose, leaf):
        said = body(certificate)
        fits = said["mesh"] == self.id and said["purpose"] == purpose and self.stands(said["public"], leaf)
        return fits and self.root_signs(b"certificate", certificate, leaf)

    def has_signed_ledger(self, parts):
        text, _, signatures = parts[CHECKPOINT][0].decode().partition("\n\n")
        root = tree_root([sha256(b"\0" + leaf).digest() for leaf in parts[LEAF]])
        lines = f"cellmesh/{self.id}\n{len(parts[LEAF])}\n{base64.b64encode(root).decode()}"
        keys = [body(each)["public"] for each in parts[CERTIFICATE] if self.certified(each, "ledger", 2**63)]
        signature = base64.b64decode(signatures.split()[2])[4:]
        return text == lines and any(verifies(key, f"{text}\n".encode(), signature) for key in keys)

    def has_signed_record(self, signed, leaf):
        record = body(signed)
        if (record["v"], record["mesh"]) != (1, self.id) or record["clearance"] not in self.levels:
            return False
        if "certificate" not in record:
            return "cell" not in record and self.root_signs(b"admin", signed, leaf)
        cell, name = body(record["certificate"]), record.get("cell", "")
        return (
            self.certified(record["certificate"], "cell", leaf)
            and (name.startswith(cell["name"] + "-") if cell["pool"] else name == cell["name"])
            and cell["not_before"] <= record["time"] <= cell["not_after"]
            and self.levels.index(record["clearance"]) <= self.levels.index(cell["clearance"])
            and record["act"] not in ROOT_ACTS.split()
            and signs(cell["public"], b"admin", signed)
        )


def check(export, root_file):
    """The findings, each with its leaf."""
    parts, places = parts_of(export), {}
    mesh = Mesh(root_file, parts[REVOCATION])
    if not mesh.has_signed_ledger(parts):
        return [["problem", None]]
    for place, leaf in enumerate(map(cbor2.loads, parts[LEAF])):
        if leaf["kind"] == "admin":
            places.setdefault(leaf["entry"], place)
    records = {sha256(signed[:-64]).digest(): signed for signed in parts[ADMIN]}
    findings = [["dropped", place] for key, place in places.items() if key not in records]
    for key, signed in records.items():
        if key not in places:
            findings.append(["invented", None])
        elif not mesh.has_signed_record(signed, places[key]):
            findings.append(["untrusted", places[key]])
    return findings
