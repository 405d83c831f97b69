"""`tests/multicast/test_encryption.py` looks at a real link."""

from snapserve.rpc.bulk_cipher import RECORD_SIZE, TAG_SIZE, BulkCipher, batches

TEXTS = [b"one record", b"one record", b"the third"]


def encrypted(cipher):
    found = [bytearray(len(text) + TAG_SIZE) for text in TEXTS]
    for text, out in zip(TEXTS, found, strict=True):
        cipher.encrypt(memoryview(text), memoryview(out))
    return found


def decrypted(key, sent):
    """The text of each record, or None where it is refused."""
    cipher = BulkCipher(key)
    outs = [bytearray(len(record) - TAG_SIZE) for record in sent]
    return [out if cipher.decrypt(record, memoryview(out)) else None for record, out in zip(sent, outs, strict=True)]


def test_equal_records_differ_within_a_message_and_between_messages():
    sent = encrypted(cipher := BulkCipher())
    assert decrypted(cipher.key, sent) == TEXTS
    assert len({bytes(record) for record in sent + encrypted(BulkCipher())}) == 6


def test_a_record_that_is_changed_moved_or_replayed_is_refused():
    first, second, third = encrypted(cipher := BulkCipher())
    assert decrypted(cipher.key, [second, first, third]) == [None, None, TEXTS[2]]
    assert decrypted(BulkCipher().key, [first]) == [None]
    first[0] ^= 1
    assert decrypted(cipher.key, [first, second]) == [None, TEXTS[1]]


def test_a_record_never_spans_two_buffers():
    pieces = [memoryview(bytes(size)) for size in (5, 2 * RECORD_SIZE + 1, 0, 7)]
    found = list(batches(pieces, memoryview(bytearray(2 * RECORD_SIZE))))
    assert [[len(plain) for plain, _ in batch.records] for batch in found] == [[5, RECORD_SIZE], [RECORD_SIZE, 1, 7]]
    assert [len(batch.encrypted) for batch in found] == [RECORD_SIZE + 5 + 2 * TAG_SIZE, RECORD_SIZE + 8 + 3 * TAG_SIZE]
