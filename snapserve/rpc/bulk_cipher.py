"""Encrypting bulk bytes with AES-256-GCM, beside a connection's TLS session. No I/O.

Python's TLS gives up the GIL for every 16 KiB that it reads, so more connections make it no faster. A record here has
1 MiB. Each message has a random key of its own, which travels in TLS. A record's nonce is its number in the message.
So a record that is changed, moved or replayed does not decrypt.
"""

import itertools
import secrets
from collections.abc import Iterable, Iterator
from typing import NamedTuple

KEY_SIZE = 32
TAG_SIZE = 16
RECORD_SIZE = 1 << 20
"""The most bytes in a record, without its tag."""
RECORDS_AT_ONCE = 2
"""In one call into the kernel. Each call costs a handover of the GIL, but more would fall out of the core's cache."""
BATCH_SIZE = RECORDS_AT_ONCE * (RECORD_SIZE + TAG_SIZE)
_NONCE_SIZE = 12


class BulkCipher:
    """One end's state for one message."""

    def __init__(self, key: bytes | None = None) -> None:
        """The sender gives no key, and gets a new one."""
        # Most commands send no bulk bytes, and need not wait for this import.
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        self.key = key or secrets.token_bytes(KEY_SIZE)
        self._cipher = AESGCM(self.key)
        self._nonces = (number.to_bytes(_NONCE_SIZE) for number in itertools.count())

    def encrypt(self, record: memoryview, out: memoryview) -> None:
        """Encrypt the next record. `out` is longer by a tag."""
        self._cipher.encrypt_into(next(self._nonces), record, None, out)

    def decrypt(self, encrypted: memoryview, out: memoryview) -> bool:
        """Decrypt the next record. False if it is not what was sent, and then `out` must not be used."""
        from cryptography.exceptions import InvalidTag

        try:
            self._cipher.decrypt_into(next(self._nonces), encrypted, None, out)
        except InvalidTag:
            return False
        return True


class Batch(NamedTuple):
    records: list[tuple[memoryview, memoryview]]
    """Each record's plain bytes, and its place in `encrypted`."""
    encrypted: memoryview


def batches(pieces: Iterable[memoryview], buffer: memoryview) -> Iterator[Batch]:
    """Cut buffers into records, and lay those out in `buffer`, which every batch uses again.

    Both ends must have pieces of the same sizes.
    """
    records: list[tuple[memoryview, memoryview]] = []
    used = 0
    for piece in pieces:
        for start in range(0, len(piece), RECORD_SIZE):
            plain = piece[start : start + RECORD_SIZE]
            size = len(plain) + TAG_SIZE
            if used + size > len(buffer):
                yield Batch(records, buffer[:used])
                records = []
                used = 0
            records.append((plain, buffer[used : used + size]))
            used += size
    if records:
        yield Batch(records, buffer[:used])
