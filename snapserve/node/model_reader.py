"""Reading a model or other files into this node's store. It is a separate process, to use the caller's hub token."""

import contextlib
import logging
import os
import sys
from pathlib import Path

from snapserve import settings
from snapserve.api import cluster
from snapserve.api.cluster import Resolved, ResolveModel, StoredFiles, StoreFiles
from snapserve.engine import option_files
from snapserve.engine.arguments import Arguments
from snapserve.errors import NotFoundError, SnapserveError
from snapserve.memory.device import Progress, no_progress
from snapserve.multicast import bucket, remote
from snapserve.multicast.pull import BackgroundPull
from snapserve.rpc.messages import Failure
from snapserve.snapshot import source
from snapserve.snapshot.checkpoint import ModelFiles
from snapserve.snapshot.store import Store
from snapserve.units import some_of


def _fetch(request: ResolveModel, pulls: list[BackgroundPull]) -> Resolved | None:
    """Pull a model and its engine images from its bucket, or else from SNAPSERVE_REMOTE.

    A pull that goes on after the answer is added to `pulls`.
    """
    model = request.model
    if os.path.exists(model) or not (bucket.is_url(model) or settings.remotes()):
        return None
    fetched = remote.fetch_model(Store(), model, lambda _: None)
    if not fetched:
        return None
    image, pulling = fetched
    if pulling and request.answers_early:
        pulls.append(pulling)
        return Resolved(image, is_arriving=True)
    if pulling:
        _finish(pulling)
    return Resolved(image)


def _finish(pulling: BackgroundPull) -> None:
    pulling.wait()
    if pulling.error:
        raise pulling.error


def resolve(request: ResolveModel, pulls: list[BackgroundPull]) -> Resolved:
    notes = []

    def watch(checkpoint: ModelFiles) -> contextlib.AbstractContextManager[Progress]:
        if checkpoint.left_out:
            notes.append(f"Left out, as not part of the model: {some_of(checkpoint.left_out, 12)}")
        return contextlib.nullcontext(no_progress)

    if request.reads and (fetched := _fetch(request, pulls)):
        return fetched
    try:
        with source.current(Store(), request.model, watch, downloads=request.reads) as image:
            return Resolved(image.id, notes)
    except NotFoundError:
        if request.reads:
            raise
        return Resolved(None)


def answer(request: ResolveModel | StoreFiles, pulls: list[BackgroundPull]) -> Resolved | StoredFiles:
    if isinstance(request, ResolveModel):
        return resolve(request, pulls)
    arguments = Arguments(request.arguments)
    if token := arguments.value("hf-token"):  # From Serve's `engine_kwargs`.
        os.environ["HF_TOKEN"] = token
    return StoredFiles(option_files.store_all(Store(), arguments, Path()))


def main() -> None:
    """The answer ends when the standard output does. If a pull fails after that, the exit code tells."""
    logging.basicConfig(format="%(message)s")
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    pulls: list[BackgroundPull] = []
    with answers:
        try:
            answers.write(cluster.encode(answer(cluster.decode(sys.stdin.buffer.read()), pulls)))
        except (SnapserveError, OSError) as error:
            answers.write(cluster.encode(Failure(str(error), getattr(error, "exit_code", 1))))
    for pulling in pulls:
        try:
            _finish(pulling)
        except (SnapserveError, OSError) as error:
            print(error, file=sys.stderr)
            sys.exit(getattr(error, "exit_code", 1))


if __name__ == "__main__":
    main()
