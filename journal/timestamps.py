"""RFC 3161 timestamps. Import it late, since its library takes a while to load."""

import hashlib
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta

import rfc3161_client as tsp
from asn1crypto import cms, core
from asn1crypto import tsp as asn1_tsp
from cryptography import x509

from cellmesh.journal.encoding import Malformed

MAX_TIMESTAMP_SIZE = 16 * 1024


class Query:
    """A request for a timestamp on the SHA-256 of a message."""

    def __init__(self, message: bytes) -> None:
        self._hash = hashlib.sha256(message).digest()
        builder = tsp.TimestampRequestBuilder().data(message).hash_algorithm(tsp.HashAlgorithm.SHA256)
        self._request = builder.cert_request(cert_request=True).nonce(nonce=True).build()
        self.data = self._request.as_bytes()

    def accepted(self, answer: bytes) -> bytes:
        """The response as it is kept. Who signed it is for an auditor to judge. Raises `Malformed`."""
        try:
            response = _in_der(answer)
            stamp = tsp.decode_timestamp_response(response).tst_info
            facts = stamp.nonce, stamp.message_imprint.message
        except Malformed:
            raise
        except (ValueError, TypeError, KeyError):
            raise Malformed("its answer is not an RFC 3161 response") from None
        if facts != (self._request.nonce, self._hash):
            raise Malformed("its timestamp answers another request")
        return response


def _in_der(answer: bytes) -> bytes:
    """Many authorities send their certificates in the order of the chain, and DER has them sorted.

    Neither that order nor the status is signed.
    """
    status = asn1_tsp.PKIStatusInfo.load(core.Sequence.load(answer, strict=True).contents).native
    if status["status"] not in ("granted", "granted_with_mods"):
        reasons = [*(status["status_string"] or ()), *sorted(status["fail_info"] or ())]
        raise Malformed(f"it refuses the request: {', '.join(reasons)[:200] or status['status']!a}")
    token = asn1_tsp.TimeStampResp.load(answer)["time_stamp_token"]
    signed = token["content"]
    if not signed["certificates"]:
        raise Malformed("its timestamp lacks the certificate that was asked for")
    ordered = sorted({each.dump() for each in signed["certificates"] if each.name == "certificate"})
    signed["certificates"] = cms.CertificateSet(contents=b"".join(ordered))
    return bytes(asn1_tsp.TimeStampResp({"status": {"status": "granted"}, "time_stamp_token": token}).dump())


class Authorities:
    """Those whose certificates lead to one of some roots."""

    def __init__(self, files: Iterable[bytes]) -> None:
        """Each holds certificates in PEM, or one in DER. Raises `Malformed`."""
        try:
            roots = [each for data in files for each in _certificates(data)]
        except ValueError:
            raise Malformed("the root of a timestamp authority must be a certificate in PEM or DER") from None
        self._verifier = tsp.VerifierBuilder(roots=roots).build()

    def span(self, response: bytes, message: bytes) -> tuple[datetime, datetime] | None:
        """Between which times one of them stamped the message. None if none did.

        Its certificate must have been valid then, so a timestamp outlasts it.
        """
        try:
            read = tsp.decode_timestamp_response(response)
            self._verifier.verify_message(read, message)
            time, stated = read.tst_info.gen_time.astimezone(UTC), read.tst_info.accuracy
            error = timedelta()
            if stated is not None:
                error = timedelta(0, stated.seconds or 0, stated.micros or 0, stated.millis or 0)
            time = time.replace(microsecond=0)
            return time - error, time + error + timedelta(seconds=1)
        except (tsp.VerificationError, ValueError, OverflowError, x509.InvalidVersion):
            return None


def _certificates(data: bytes) -> list[x509.Certificate]:
    if b"-----BEGIN" in data:
        return x509.load_pem_x509_certificates(data)
    return [x509.load_der_x509_certificate(data)]
