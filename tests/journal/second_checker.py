"""Signatures and chain by docs/journal-format.md, without cellmesh. It passes over anchors."""

import base64
import io
import json
import sys
from hashlib import sha256

import cbor2
from nacl.exceptions import BadSignatureError
from nacl.signing import VerifyKey

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

PRIVATE = {
    "start": "label correlation",
    "child": "label correlation",
    "waiting": "agent approvers",
    "message": "id",
}
PROVEN = ("mesh", "run", "kind", "outcome", "detail", "cell", "output")


def need(holds, seq, rule, verdict="invalid"):
    if not holds:
        raise ValueError(verdict, seq, rule)


def signs(cert, label, body, signature):
    try:
        return bool(VerifyKey(cert["public"]).verify(b"cellmesh %s 1\0" % label + body, signature))
    except BadSignatureError:
        return False


def covers(cert, purpose, name, time):
    named = name.startswith(cert["name"] + "-") if cert["pool"] else name == cert["name"]
    return named and cert["purpose"] == purpose and cert["not_before"] <= time <= cert["not_after"]


def check_run(roots, run, entries, objects, redacted):
    def certificate(key):
        need(sha256(data := objects.get(key, b"")).digest() == key, seq, "object")
        issued = any(signs(root, b"certificate", data[:-64], data[-64:]) for root in roots)
        need(issued, seq, "certificate", "untrusted_key")
        return cbor2.loads(data[:-64])

    prev, last, intents = bytes(32), {}, {}
    for seq, (body, signature) in enumerate(entries):
        e = cbor2.loads(body)
        kind, detail, attempt = e["kind"], e.get("detail", {}), repr((e.get("path"), e.get("attempt")))
        need(cbor2.dumps(e, canonical=True) == body and e["v"] == 1, seq, "encoding")
        need(seq or e["mesh"] == roots[0]["mesh"], seq, "certificate", "untrusted_key")
        need(e["mesh"] == roots[0]["mesh"], seq, "mesh")
        for rule, field, value in (("run", "run", run), ("sequence", "seq", seq), ("previous", "prev", prev)):
            need(e[field] == value, seq, rule)
        signer, shared = certificate(e["key"]), seq + 1 < len(entries) and entries[seq + 1][1] == signature
        if shared:  # The last entry of the commit is signed, and covers this one if it has the same key.
            need(cbor2.loads(entries[seq + 1][0])["key"] == e["key"], seq + 1, "signature")
        else:
            node = sha256(body).digest()
            for at in range(64, len(signature), 32):
                node = sha256(b"\1" + b"".join(sorted([node, signature[at : at + 32]]))).digest()
            label, message = (b"group", node) if signature[64:] else (b"entry", body)
            need(signs(signer, label, message, signature[:64]), seq, "signature")
        need((kind == "start") == (seq == 0), seq, "start")
        need(last.get("kind") != "seal", seq, "seal")
        if kind in ("start", "takeover"):
            need("coordinator" in e and e["epoch"] > last.get("epoch", -1), seq, "takeover")
            name, latest = e["coordinator"], 0
        else:
            need("coordinator" not in e and all(e[f] == last[f] for f in ("key", "epoch")), seq, "takeover")
        need(covers(signer, "cell", name, latest := max(latest, e["time"])), seq, "certificate")
        payload = e.get("input" if kind in ("start", "intent") else "output")
        for key in e.get("objects", []) + [payload] * (payload is not None and payload not in redacted):
            need(sha256(objects.get(key, b"")).digest() == key, seq, "object")
        if kind in PRIVATE and (private := objects.get(payload, b"")[16:].partition(b"\0")[2]):
            need(json.loads(private).keys() <= set(PRIVATE[kind].split()) - detail.keys(), seq, "object")
        away = kind in ("completed", "failed") and e.get("cell", name) != name
        excused = kind == "failed" and detail.get("unreported") is True
        if "proof" in e or (away and not excused) or (kind == "vote" and detail.get("scheme") == "signature"):
            need("proof" in e, seq, "proof")
            prover = certificate((said := cbor2.loads(e["proof"][0]))["key"])
            who = ("person", detail.get("voter")) if kind == "vote" else ("cell", e.get("cell"))
            same = all(said.get(f) == e.get(f) for f in PROVEN) and said["intent"] == intents.get(attempt)
            need(same and covers(prover, *who, e["time"]), seq, "proof")
            need(signs(prover, b"vote" if kind == "vote" else b"receipt", *e["proof"]), seq, "proof")
        prev, last = sha256(body).digest(), e
        intents |= {attempt: prev} if kind == "intent" else {}
    return "valid_so_far" if last["kind"] != "seal" else "redacted" if redacted else "complete"


class Frames(io.BytesIO):
    def number(self):
        return int.from_bytes(self.read(4))

    def sized(self):
        return self.read(self.number())

    def piece(self):
        sizes = (divmod(self.number(), 2**24) for _ in range(self.number()))
        entries = [(self.read(size), self.read(64 + 32 * hashes)) for hashes, size in sizes]
        objects = {self.read(32): self.sized() for _ in range(self.number())}
        return entries, objects, [self.read(32) for _ in range(self.number())]


def format_1(file):
    runs = [(file.sized().decode(), file.piece(), file.sized()) for _ in range(file.number())]
    need(file.read() == bytes(4), None, "bundle")
    return [(run, None, [piece]) for run, piece, _anchor in runs]


def format_2(file):
    frame, runs = zstd.ZstdDecompressor(), []
    parts = Frames(frame.decompress(data := file.read()))
    need(frame.unused_data == sha256(data[:-32]).digest(), None, "bundle")
    need(parts.read(1) + parts.sized() == bytes(5), None, "bundle")
    while kind := parts.read(1):
        need(kind == b"\1" or (kind == b"\2" and runs), None, "bundle")
        part = Frames(parts.sized())
        if kind == b"\1":
            runs.append((part.sized().decode(), (part.sized(), part.sized(), part.number()), []))
        else:
            runs[-1][2].append(part.piece())
    return runs


def check(bundle, root_file):
    roots = [cbor2.loads(base64.b64decode(text)[:-64]) for text in root_file.split("cellmesh-root-1")[1:]]
    file, verdicts = Frames(bundle), []
    read = {b"cellmesh bundle 1\n": format_1, b"cellmesh bundle 2\n": format_2}.get(file.read(18))
    need(read, None, "bundle")
    for run, heading, pieces in read(file):
        entries, redacted = ([each for piece in pieces for each in piece[part]] for part in (0, 2))
        objects = {key: data for piece in pieces for key, data in piece[1].items()}
        verdicts.append(check_run(roots, run, entries, objects, redacted))
        need(heading in (None, (entries[0][0], entries[-1][0], bool(redacted))), None, "bundle")
    return max(verdicts, key=["complete", "redacted", "valid_so_far"].index)
