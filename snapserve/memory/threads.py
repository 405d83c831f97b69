"""Sharing a list of jobs between threads."""

import os
import threading
from collections.abc import Callable, Iterator

MOST_THREADS = 16


def core_count() -> int:
    return min(len(os.sched_getaffinity(0)), MOST_THREADS)


def share_out(jobs: int, threads: int, work: Callable[[Iterator[int]], object]) -> None:
    """Run `work` in each thread on an iterator of job numbers. The first error stops them all and is raised."""
    numbers = iter(range(jobs))
    errors: list[BaseException] = []

    def until_error() -> Iterator[int]:
        for number in numbers:
            if errors:
                return
            yield number

    def run() -> None:
        try:
            work(until_error())
        except BaseException as error:
            errors.append(error)

    others = [threading.Thread(target=run, name="snapserve-io") for _ in range(min(threads, jobs) - 1)]
    for thread in others:
        thread.start()
    if jobs:
        run()
    for thread in others:
        # Even after Ctrl-C, no thread may outlive the memory it writes to.
        while thread.is_alive():
            try:
                thread.join()
            except KeyboardInterrupt as error:
                errors.append(error)
    if errors:
        raise errors[0]
