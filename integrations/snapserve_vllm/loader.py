"""The model loader: restore the engine image if that is safe, and otherwise load as vLLM does and save one."""

import contextlib
import gc
import logging
import os
import time
from collections.abc import Iterator

import torch

from snapserve import metrics, settings
from snapserve.engine import messages
from snapserve.errors import DamagedError, InputError, SnapserveError
from snapserve.multicast import remote
from snapserve.snapshot import engine, tensors
from snapserve.snapshot.capture import Capture
from snapserve.snapshot.image import Image
from snapserve.snapshot.manifest import Part
from snapserve.snapshot.store import Store
from snapserve.snapshot.view import viewed_image
from snapserve_vllm import agent_connection, compile_caches, key, mapped_arenas, origin, restore, saving, upstream
from snapserve_vllm.mapped_arenas import AttachedArena
from snapserve_vllm.origin import Origin
from snapserve_vllm.relocation import Relocation
from snapserve_vllm.upstream import LoadConfig, ModelConfig, VllmConfig, WeightsIterator

logger = logging.getLogger("snapserve")


class _Miss(Exception):
    """The engine image is not used. `save` says whether writing one would help the next start."""

    def __init__(self, reason: str, save: bool = True) -> None:
        super().__init__(reason)
        self.save = save


class SnapserveLoader(upstream.StockLoader):
    """vLLM's loader for `--load-format snapserve`."""

    def __init__(self, load_config: LoadConfig) -> None:
        super().__init__(load_config)
        self.reading: tuple[str, Origin] | None = None
        self.as_built: dict[str, str] = {}

    def load_model(self, vllm_config: VllmConfig, model_config: ModelConfig, prefix: str = "") -> torch.nn.Module:
        return _Load(self, vllm_config, model_config, prefix).run()

    def load_as_vllm_does(self, config: VllmConfig, model_config: ModelConfig, prefix: str) -> torch.nn.Module:
        model: torch.nn.Module = super().load_model(config, model_config, prefix)
        return model

    def load_weights(self, model: torch.nn.Module, model_config: ModelConfig) -> None:
        self.as_built = restore.take_inventory(model, model_config.model).attributes
        super().load_weights(model, model_config)

    def tensors_of(self, model: str) -> WeightsIterator | None:
        if self.reading and self.reading[0] == model:
            return self.reading[1].tensors()
        image = viewed_image(model)
        return _tensors_of_image(image) if image else None

    def get_external_weight_memory(self, vllm_config: VllmConfig) -> int:
        """What the agent has already put on this GPU for this worker, so that vLLM counts it as weights."""
        agent = agent_connection.find(messages.TARGET, _part_name(vllm_config), upstream.device_of(vllm_config))
        return agent.report(messages.CountArenas, gpu=agent.gpu).size if agent else 0

    def on_sleep(self, level: int) -> None:
        saving.wait()


def _tensors_of_image(image: str) -> WeightsIterator:
    with contextlib.closing(origin.of_view(image)) as found:
        found.fetch_weights()
        yield from found.tensors()


def _part_name(config: VllmConfig) -> str:
    return f"rank{config.parallel_config.rank}"


class _Load:
    """One rank's load of one model."""

    def __init__(self, loader: SnapserveLoader, config: VllmConfig, model_config: ModelConfig, prefix: str) -> None:
        self._loader = loader
        self._config = config
        self._model_config = model_config
        self._prefix = prefix
        self._device = upstream.device_of(config)
        self._part = _part_name(config)
        role = "draft" if upstream.is_draft(config, model_config, prefix) else messages.TARGET
        self._settings = key.settings(config, model_config, prefix, role)
        self._agent = agent_connection.find(role, self._part, self._device)
        self._needs_canary = self._agent is not None and role == messages.TARGET
        is_first = role == messages.TARGET and config.parallel_config.rank == 0
        self._saves_caches = is_first and compile_caches.is_in_use()
        self._origin: Origin | None = None
        self._outline: str | None = None
        self._needs_loading: str | None = None

    def run(self) -> torch.nn.Module:
        started = time.perf_counter()
        if self._agent:
            self._agent.report(messages.Loading)
        undo_building = upstream.undo_for_building(self._config)
        try:
            with self._on_all_ranks():
                image = self._find_image()
            with image, self._on_all_ranks():
                model = self._restore(image)
                compile_caches.unpack(image)
        except _Miss as miss:
            reason = str(miss)
            save = miss.save
        else:
            assert self._origin is not None
            self._origin.close()
            name = engine.name_for(image.header.key)
            done = "Used" if self._needs_loading else "Restored and verified"
            logger.info("%s %s of %s in %.2f s.", done, self._part, name, time.perf_counter() - started)
            if not self._agent:
                metrics.LOAD_SECONDS.add(time.perf_counter() - started, "", "plugin", "weights")
            if self._saves_caches:
                saving.start_caches(image.store, name)
            self._report(image.id, None, name, saving=False)
            return model
        # Never the half-restored model: free all of it, and build a new one.
        model = torch.nn.Module()
        self._outline = None
        mapped_arenas.forget(self._agent)
        undo_building()
        gc.collect()
        if self._agent:
            self._agent.report(messages.DropArena)
        return self._load_unprocessed(reason, save)

    @contextlib.contextmanager
    def _on_all_ranks(self) -> Iterator[None]:
        """Make the tensor-parallel ranks agree: if one misses the engine image, they all do."""
        try:
            yield
        except _Miss as miss:
            upstream.all_ranks(False)
            # Whatever keeps one rank from saving leaves the image incomplete.
            raise _Miss(str(miss), upstream.all_ranks(miss.save)) from None
        if not upstream.all_ranks(True):
            raise _Miss("another rank could not use the engine image", upstream.all_ranks(True))

    def _find_image(self) -> Image:
        found = self._find_origin()
        self._origin = found
        if unsupported_reason := upstream.engine_unsupported_reason(self._config):
            raise _Miss(unsupported_reason, save=False)
        if found.image is None:
            raise _Miss("these weights are new to the store, or have changed")
        wanted = engine.full_key(found.image, self._settings)
        name = engine.name_for(wanted)
        try:
            record = found.store.lookup(name)
            if record and record.refused:
                raise _Miss(f"{name} was set aside: {record.refused}. `snapserve rm {name}` tries again", save=False)
            image = self._open_or_fetch(found.store, name)
            if image is None:
                raise _Miss(engine.explain_miss(found.store, wanted))
        except (SnapserveError, OSError) as error:
            raise _Miss(f"the store cannot be read: {error}", save=False) from None
        if image.manifest.part(self._part) is None or (self._needs_canary and image.header.canary is None):
            image.close()
            raise _Miss(f"{name} has no {'canary' if image.manifest.part(self._part) else self._part} yet")
        return image

    def _open_or_fetch(self, store: Store, name: str) -> Image | None:
        image = engine.open_usable(store, name)
        if not settings.remotes() or (image and image.manifest.part(self._part)):
            return image
        if image:
            image.close()
        # The agent opens an image by its id at every wake, and the id changes as other ranks arrive.
        return remote.fetch_part(store, name, self._part, early=self._agent is None) or engine.open_named(store, name)

    def _find_origin(self) -> Origin:
        viewed = viewed_image(self._model_config.model)
        if self._model_config.quantization == "torchao":
            if viewed:
                raise InputError(
                    "torchao checkpoints cannot be served from an image. Use `vllm serve` on the checkpoint."
                )
            raise _Miss("torchao keeps its tensors in classes of its own", save=False)
        if viewed:
            return origin.of_view(viewed)
        try:
            return origin.of_checkpoint(self._loader, self._model_config)
        except (SnapserveError, OSError, RuntimeError) as error:
            # If the checkpoint itself is at fault, vLLM's own loader says so next.
            raise _Miss(f"no image can be used: {str(error).rstrip('.')}", save=False) from None

    def _restore(self, image: Image) -> torch.nn.Module:
        part = image.manifest.part(self._part)
        assert part is not None
        self._needs_loading = part.needs_loading
        try:
            return self._load_and_relocate(image, part) if part.needs_loading else self._build_and_fill(image, part)
        except DamagedError as damage:
            miss = _Miss(damage.cause.rstrip("."))
        except restore.Outdated as error:
            miss = _Miss(str(error))
        except (SnapserveError, OSError, torch.OutOfMemoryError) as error:
            miss = _Miss(f"restoring failed: {str(error).rstrip('.')}", save=False)
        except Exception as error:
            # Model code that cannot be built empty or processed twice fails the same way every time.
            logger.debug("Restoring failed.", exc_info=True)
            reason = str(error) if isinstance(error, restore.Unrestorable) else f"restoring raised {error!r}"
            if part.needs_loading:
                with contextlib.suppress(OSError):
                    engine.refuse(image, reason)
            self._needs_loading = reason
            miss = _Miss(reason, save=not part.needs_loading)
        raise miss

    @property
    def _arena_agent(self) -> agent_connection.AgentConnection | None:
        """The agent, if this engine can map its arenas. vLLM's own sleep backend frees only what it has allocated."""
        is_ours = self._model_config.sleep_mode_backend == upstream.NAME
        return self._agent if is_ours or not self._model_config.enable_cumem_allocator else None

    def _build_and_fill(self, image: Image, part: Part) -> torch.nn.Module:
        path = self._model_config.model
        model = self._loader.build_empty(self._config, self._model_config, self._prefix)
        restore.check_as_built(part, restore.take_inventory(model, path))
        arena = None
        if agent := self._arena_agent:
            arena = AttachedArena(agent, image, part)
            storages = restore.from_arena(part, arena.storage)
        else:
            if self._agent:
                self._agent.report(messages.DropArena)
            tier = image.tier
            storages = tensors.load_apart(image, part, self._device)
            metrics.LOADED_BYTES.add(part.size, tier)
        restore.install(model, part, storages)
        with restore.NoWrites(part, storages):
            self._loader.finish_restored(model, self._model_config, self._device)
        restore.move_back(model, part, storages)
        storages = restore.check(image, part, restore.take_inventory(model, path))
        if arena:
            arena.register(storages)
            self._outline = arena.outline
        return model

    def _load_and_relocate(self, image: Image, part: Part) -> torch.nn.Module:
        """Load the source image. Under an agent, the weights then move into the arena, so that they can be released."""
        logger.info("Loading from the source image, because %s.", part.needs_loading)
        if self._agent:
            self._agent.report(messages.DropArena)
        agent = self._arena_agent
        if agent is None:
            return self._load_as_vllm_does()
        with upstream.returning_freed_memory(self._config):
            model = self._load_as_vllm_does()
            relocation = Relocation(image, part, restore.take_inventory(model, self._model_config.model))
            relocation.free()
        arena = AttachedArena(agent, image, part)
        arena.register(relocation.finish(arena.storage))
        self._outline = arena.outline
        return model

    def _load_as_vllm_does(self) -> torch.nn.Module:
        found = self._origin
        if found:
            found.fetch_weights()
        self._loader.reading = (self._model_config.model, found) if found and found.image else None
        try:
            return self._loader.load_as_vllm_does(self._config, self._model_config, self._prefix)
        finally:
            self._loader.reading = None

    def _capture(self, model: torch.nn.Module) -> Capture:
        needs_loading = self._needs_loading or upstream.why_loading_is_needed(model)
        if not upstream.all_ranks(not needs_loading):
            needs_loading = needs_loading or "another rank must"
        if unsupported_reason := upstream.model_unsupported_reason(model):
            raise restore.Unrestorable(unsupported_reason)
        loaded = restore.take_inventory(model, self._model_config.model)
        return saving.capture(self._part, self._loader.as_built, loaded, needs_loading)

    def _load_unprocessed(self, reason: str, save: bool) -> torch.nn.Module:
        found = self._origin
        source = "the source image" if found and found.image else "the checkpoint"
        logger.log(
            logging.INFO if save and "damaged" not in reason else logging.WARNING,
            "Loading from %s, because %s.",
            source,
            reason,
        )
        model = self._load_as_vllm_does()
        weights = None
        if found and save:
            try:
                weights = self._capture(model)
            except (restore.Unrestorable, SnapserveError) as error:
                reason = str(error)
                logger.warning("This model gets no engine image and loads from its source image, because %s.", reason)
        if found and found.checkpoint and not found.image:
            found.checkpoint.check_unchanged()
        name = None
        if found and weights and self._agent:
            name = engine.name_for(engine.full_key(found.ensure_image(in_background=False), self._settings))
        self._report(None, reason, name, saving=weights is not None)
        if found:
            agent = self._agent if weights else None
            on_done = (lambda error: agent.report(messages.Saved, error=error)) if agent else None
            saving.start(found, self._settings, weights, self._device, on_done, self._saves_caches)
        return model

    def _report(self, restored: str | None, reason: str | None, name: str | None, saving: bool) -> None:
        if self._agent:
            model = self._model_config
            self._agent.report(
                messages.Loaded,
                gpu=self._agent.gpu,
                restored=restored,
                reason=reason,
                outline=self._outline,
                image_name=name,
                saving=saving,
                ranks=self._config.parallel_config.world_size,
                dtype=self._settings["dtype"],
                vocabulary=model.get_vocab_size(),
                max_length=model.max_model_len,
                max_requests=self._config.scheduler_config.max_num_seqs,
                pid=os.getpid(),
            )
