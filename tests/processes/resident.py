"""A small program to dump. It holds one of each thing that an engine holds, and its socket calls its functions."""

import ctypes
import json
import mmap
import os
import socket
import sys
import threading
import time

MIB = 1 << 20
RUN = "/proc/fs/snapserve/run"
libc = ctypes.CDLL(None)
libc.malloc.restype = libc.calloc.restype = libc.realloc.restype = ctypes.c_void_p
libc.free.argtypes, libc.realloc.argtypes = [ctypes.c_void_p], [ctypes.c_void_p, ctypes.c_size_t]
library = ctypes.CDLL(sys.argv[1])


def filled(count, size=64 << 10):
    blocks = [libc.malloc(size) for _ in range(count)]
    for block in blocks:
        ctypes.memmove(block, os.urandom(size), size)
    return blocks


objects = [str(number) for number in range(1_000_000)]
heap, thread_heap = filled(500), []
(thread := threading.Thread(target=lambda: thread_heap.extend(filled(500)))).start()
thread.join()
large = filled(2, 40 * MIB)
sparse = libc.calloc(1, 300 * MIB)
ctypes.memset(sparse, 1, MIB)
ctypes.memset(sparse + 299 * MIB, 1, MIB)
own = mmap.mmap(-1, 8 * MIB, mmap.MAP_PRIVATE)
own.write(b"\1" * len(own))
zeros = mmap.mmap(-1, 200 * MIB, mmap.MAP_PRIVATE)
zeros.write(bytes(len(zeros)))
unnamed = mmap.mmap(-1, MIB)
unnamed[:3] = b"old"
with open(f"{RUN}/segment", "w+b") as file:
    file.truncate(100 * MIB)
    segment = mmap.mmap(file.fileno(), 0)
segment[:3] = b"old"
listener = socket.create_server(("127.0.0.1", 0))
one_end = socket.create_connection(listener.getsockname())
other_end = listener.accept()[0]
abstract = socket.create_server(f"\0resident-{os.urandom(8).hex()}", family=socket.AF_UNIX)
if not os.fork():
    # Its memory differs from its parent's at the same addresses.
    objects[:] = ["child"] * len(objects)
    while data := other_end.recv(99):
        other_end.sendall(b" ".join([data, segment[:3], unnamed[:3], objects[-1].encode()]))
    os._exit(0)


def total():
    return sum(map(int, objects))


def ask_child():
    one_end.sendall(b"asked")
    return one_end.recv(99).decode()


def write(text):
    segment[:3] = unnamed[:3] = objects[0] = text.encode()
    print(text, flush=True)


def clock():
    return time.monotonic()


def discard_and_grow():
    """Whether each of these reads as zeros, or keeps its bytes."""
    own.madvise(mmap.MADV_DONTNEED, 0, MIB)
    own.madvise(mmap.MADV_FREE, 2 * MIB, MIB)
    own.resize(16 * MIB)
    results = [not any(own[:MIB]), not any(own[8 * MIB :])]
    for block, size in ((large[0], 40 * MIB), (large[1], 40 * MIB), (sparse, 300 * MIB)):
        before = ctypes.string_at(block, size)
        grown = libc.realloc(block, size + 50 * MIB)
        ctypes.memset(grown + size, 2, 50 * MIB)
        results.append(ctypes.string_at(grown, size) == before)

    def reuse(blocks):
        for block in blocks:
            libc.free(block)
        libc.malloc_trim(0)
        cleared = [libc.calloc(1, 64 << 10) for _ in range(2 * len(blocks))]
        results.append(all(ctypes.string_at(block, 64 << 10) == bytes(64 << 10) for block in cleared))

    reuse(heap)
    (thread := threading.Thread(target=reuse, args=(thread_heap,))).start()
    thread.join()
    return results


with socket.create_server(f"{RUN}/socket", family=socket.AF_UNIX) as server:
    while True:
        with server.accept()[0] as connection:
            name, *arguments = json.loads(connection.recv(999))
            connection.sendall(json.dumps(globals()[name](*arguments)).encode())
