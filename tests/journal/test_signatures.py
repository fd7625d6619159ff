import pytest

from cellmesh.journal import signatures
from cellmesh.journal.encoding import HASH_SIZE, SIGNATURE_SIZE, Malformed
from cellmesh.journal.frames import FrameReader, FrameWriter
from cellmesh.journal.segments import pack, unpack
from cellmesh.journal.signatures import MAX_GROUP, MAX_PATH, covers
from tests.support.journals import Keys

KEY, OTHER = (Keys().identity(name).key for name in ("east", "west"))


def group(size):
    return signatures.sign(KEY, [[b"first" * 8, b"last %d" % number * 8] for number in range(size)])


@pytest.mark.parametrize("size", range(1, MAX_GROUP + 1))
def test_each_commit_of_a_group_is_covered_alone_by_the_one_signature(size):
    commits = group(size)
    assert len({signature[:SIGNATURE_SIZE] for entries in commits for _, signature in entries}) == 1
    for entries, following in zip(commits, [*commits[1:], None], strict=True):
        (first, _), (last, signature) = entries
        assert covers(KEY.public, last, signature)
        assert unpack(pack(entries, {})).entries == entries
        assert not covers(KEY.public, first, signature)
        assert not (following and covers(KEY.public, following[-1][0], signature))


def test_another_key_or_any_change_to_a_path_is_refused():
    last, signature = group(5)[2][-1]
    changed = [
        signature[:at] + bytes([signature[at] ^ 1]) + signature[at + 1 :] for at in range(len(signature))
    ]
    cut = [signature[:end] for end in range(len(signature))]
    assert not any(covers(KEY.public, last, each) for each in [*changed, *cut, signature + bytes(HASH_SIZE)])
    assert not covers(OTHER.public, last, signature)


def test_only_a_segment_may_leave_a_repeated_signature_out():
    frames = FrameWriter(b"")
    frames.signed(group(2)[0], compact=True)
    with pytest.raises(Malformed, match="path"):
        FrameReader(frames.finish(), b"").signed()


def test_a_path_past_the_limit_is_refused():
    with pytest.raises(Malformed, match=f"limit of {MAX_PATH}"):
        unpack(pack([(b"body", bytes(SIGNATURE_SIZE + HASH_SIZE * (MAX_PATH + 1)))], {}))
