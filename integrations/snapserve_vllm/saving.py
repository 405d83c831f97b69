"""After a miss: hash the weights during the load, and write the images in the background once the engine is warm."""

import logging
import threading
import time
from collections.abc import Callable, Mapping

import msgspec
import torch

from snapserve.multicast import remote
from snapserve.snapshot import engine
from snapserve.snapshot.capture import Capture, host_copy, why_not_plain
from snapserve.snapshot.inventory import Inventory
from snapserve.snapshot.store import Store
from snapserve.snapshot.writer import ImageWriter
from snapserve.units import KIB, format_size
from snapserve_vllm import compile_caches, relocation, upstream
from snapserve_vllm.origin import Origin
from snapserve_vllm.restore import Unrestorable, final_attributes

logger = logging.getLogger("snapserve")

_LARGEST_SCRATCH = 64 * KIB  # Kernels keep scales, locks and workspaces in parameters this small, and write to them.
_threads: list[threading.Thread] = []
_waited_for = threading.Event()


def capture(name: str, built: Mapping[str, str], loaded: Inventory, needs_loading: str | None = None) -> Capture:
    """Hash a loaded model's weights, and describe them as a part of an engine image.

    `built` has the model's attributes from before its weights were loaded. `needs_loading` says why the model cannot
    be built empty and given processed weights, if that is known.
    """
    needs_loading = needs_loading or _unrestorable_tensor(built, loaded)
    part, storages = relocation.describe(loaded, name)
    weights = {t.blob for t in part.tensors if t.role == "parameter" and part.blobs[t.blob] > _LARGEST_SCRATCH}
    offloaded = [t.name for t in part.tensors if t.blob in weights.intersection(part.on_host)]
    if offloaded:
        raise Unrestorable(f"{offloaded[0]} is kept on the host")
    if needs_loading:
        weights = relocation.movable_blobs(part, storages, loaded, _LARGEST_SCRATCH + 1)
        part = msgspec.structs.replace(part, needs_loading=needs_loading)
    else:
        final = final_attributes(loaded)
        as_built = {path: built.get(path) for path in {**built, **final} if built.get(path) != final.get(path)}
        part = msgspec.structs.replace(part, attributes=final, as_built=as_built)
    private = [blob for blob in range(len(storages)) if blob not in weights]
    for blob in private:
        # Serving may change these before the background copy runs, and host copies cost the KV cache nothing.
        storages[blob] = host_copy(storages[blob])
    return Capture(msgspec.structs.replace(part, private=private), storages)


def _unrestorable_tensor(built: Mapping[str, str], loaded: Inventory) -> str | None:
    """Describe the first tensor that an empty model could not be given, if there is one."""
    for path, tensor in loaded.tensors.items():
        if not tensor.is_meta and (kind := why_not_plain(tensor)):
            return f"{path} is {kind}"
        if path.rpartition(".")[2] == "weight" and not tensor.numel() and not built.get(path, "[0]>").endswith("[0]>"):
            return f"a kernel has taken {path} into memory of its own"
    return None


def start(
    origin: Origin,
    settings: engine.Key,
    weights: Capture | None,
    device: torch.device,
    on_done: Callable[[str | None], object] | None,
    saves_caches: bool,
) -> None:
    """Write the source image if it is missing, then `weights` as this rank's part. It takes over `origin`.

    `on_done` gets the error, if any. Someone then waits for the image, so it is written at full speed.
    """
    # On a GPU, a copy must not overlap memory profiling or graph capture. Warm-up also shows what kernels write to.
    has_compiled = upstream.warm_up_watch()
    is_warm = has_compiled if device.type == "cuda" or (weights and weights.part.needs_loading) else lambda: True
    held = [weights]  # The thread pops it, so that the weights are not referenced once they are written.
    has_weights = weights is not None

    def run() -> None:
        error = None
        try:
            if not _wait_for(is_warm):
                return
            _write(origin, settings, held.pop(), in_background=on_done is None)
            if origin.image and on_done is None:  # Under an agent the image is not whole yet, and `warm` sends it.
                remote.publish(origin.store, origin.image.id)
            if origin.image and has_weights and saves_caches and _wait_for(has_compiled):
                compile_caches.save(origin.store, engine.name_for(engine.full_key(origin.image, settings)))
                remote.publish(origin.store, origin.image.id)
        except Exception as failure:
            error = str(failure) or repr(failure)
            logger.warning("No image was written, so the next start misses too: %s", error)
        finally:
            origin.close()
        if on_done:
            on_done(error)

    _start_thread(run)


def start_caches(store: Store, name: str) -> None:
    """After a hit: add to that engine image whatever the engine goes on to compile."""
    has_compiled = upstream.warm_up_watch()

    def run() -> None:
        if _wait_for(has_compiled):
            compile_caches.save(store, name)

    _start_thread(run)


def _wait_for(is_warm: Callable[[], bool]) -> bool:
    """Wait until the engine is warm, or `wait` is called. False if the process is exiting."""
    while not (is_warm() or _waited_for.is_set()):
        if not threading.main_thread().is_alive():
            return False
        time.sleep(0.01)
    return True


def _start_thread(run: Callable[[], None]) -> None:
    # Not a daemon, so that a short script's engine finishes the image before it exits.
    _threads.append(threading.Thread(target=run, name="snapserve-save", daemon=False))
    _threads[-1].start()


def wait() -> None:
    """Finish writing now, as before the weights are put to sleep."""
    _waited_for.set()
    while _threads:
        _threads.pop().join()
    _waited_for.clear()


def _write(origin: Origin, settings: engine.Key, weights: Capture | None, in_background: bool) -> None:
    source = origin.ensure_image(in_background)
    if weights is None:
        return
    if weights.part.needs_loading:
        weights = weights.with_written_private()
    key = engine.full_key(source, settings)
    with ImageWriter(origin.store, threads=2 if in_background else None) as writer:
        engine.add_part(writer, source, key, weights.part, weights.save(writer))
        added = format_size(writer.bytes_added)
    logger.info("Wrote %s of %s, which added %s to the store.", weights.part.name, engine.name_for(key), added)
