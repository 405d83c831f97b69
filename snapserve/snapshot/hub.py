"""Fetching a checkpoint from the Hugging Face hub, through its usual cache."""

import contextlib
import glob
import re
from pathlib import Path

from snapserve.errors import InputError, NotFoundError, SnapserveError
from snapserve.snapshot import selection
from snapserve.snapshot.checkpoint import named_weights, read_weight_map


class Unreachable(SnapserveError):
    """The hub cannot be asked, and the model is not in its cache."""


def is_hub_id(text: str) -> bool:
    return bool(re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*(@\S+)?", text, re.ASCII))


def add_side_files(repo: str, folder: Path) -> None:
    """Complete a folder of the hub's cache that another program has filled only in part, if the hub can be asked."""
    with contextlib.suppress(SnapserveError):
        HubModel(f"{repo}@{folder.name}", cache=folder.parents[2]).download_side_files()


class HubModel:
    """`org/name[@revision]` as the hub has it now, or as the cache has it when the hub cannot be asked."""

    def __init__(self, reference: str, cache: Path | None = None) -> None:
        from huggingface_hub import HfApi, errors

        self._repo, _, revision = reference.partition("@")
        self._revision, self._cache = revision or None, cache
        self._names: list[str] = []
        self._failure = ""
        self.commit: str | None = None
        try:
            info = HfApi().model_info(self._repo, revision=self._revision, timeout=30)
            self.commit, self._names = info.sha, [file.rfilename for file in info.siblings or []]
        except errors.GatedRepoError:
            raise self._gated() from None
        except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError, errors.HFValidationError):
            raise NotFoundError(
                f"{reference} is not a path, an image, or a model on the Hugging Face hub that you can read. "
                "Check the spelling, and for a private model run `hf auth login`."
            ) from None
        except Exception as error:  # The HTTP client, and so its errors, differ between releases of the hub library.
            self._failure = str(error).splitlines()[0] if str(error) else type(error).__name__

    def download(self) -> Path:
        """Fetch the weights in one layout and the files that go with them."""
        if not self._names:
            return self.cached()
        weights = selection.choose_weights(self._names, self._repo)
        folder = self._fetch(weights + self._side_files)
        if (named := named_weights(folder)) and named != weights:
            folder = self._fetch(weights := named, folder.name)
        if selection.is_index(weights[0]):
            folder = self._fetch([*weights, *set(read_weight_map(folder / weights[0]).values())], folder.name)
        return folder

    def download_side_files(self) -> Path:
        return self._fetch(self._side_files) if self._side_files else self.cached()

    @property
    def _side_files(self) -> list[str]:
        return [name for name in self._names if selection.is_side_file(name)]

    def _fetch(self, names: list[str], revision: str | None = None) -> Path:
        from huggingface_hub import errors, snapshot_download

        patterns, revision = [glob.escape(name) for name in names], revision or self._revision
        try:
            return Path(
                snapshot_download(self._repo, revision=revision, allow_patterns=patterns, cache_dir=self._cache)
            )
        except errors.GatedRepoError:
            raise self._gated() from None
        except Exception as error:
            raise SnapserveError(
                f"Downloading {self._repo} failed: {error}. Run the command again to resume."
            ) from error

    def cached(self) -> Path:
        """Its folder in the cache. Nothing is downloaded."""
        from huggingface_hub import try_to_load_from_cache

        for name in ("config.json", "params.json", "adapter_config.json", "model.safetensors", "tokenizer_config.json"):
            if isinstance(path := try_to_load_from_cache(self._repo, name, revision=self._revision), str):
                return Path(path).parent
        raise Unreachable(
            f"{self._repo} is not a path or an image, is not in the Hugging Face cache, and the hub cannot be asked: "
            f"{self._failure}"
        )

    def _gated(self) -> InputError:
        return InputError(f"{self._repo} is gated. Accept its terms on the Hugging Face hub, then run `hf auth login`.")
