"""Which texts show in the packets of a test host, whose network namespace the test has made."""

import contextlib
import socket
import threading

_EVERY_PROTOCOL = socket.htons(3)
_RCVBUFFORCE = 33


@contextlib.contextmanager
def watched(host, texts):
    """Gives the set of those seen so far, on any of the host's interfaces."""
    seen, is_over = set(), threading.Event()

    def read(packets):
        while not is_over.is_set():
            with contextlib.suppress(TimeoutError):
                packet = packets.recv(1 << 17)
                seen.update(text for text in texts if text.encode() in packet)

    with host.entered():
        packets = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, _EVERY_PROTOCOL)
    with packets:
        packets.settimeout(0.2)
        with contextlib.suppress(PermissionError):  # With a small buffer, it may miss a packet on a busy machine.
            packets.setsockopt(socket.SOL_SOCKET, _RCVBUFFORCE, 64 << 20)
        (reading := threading.Thread(target=read, args=(packets,))).start()
        try:
            yield seen
        finally:
            is_over.set()
            reading.join()
