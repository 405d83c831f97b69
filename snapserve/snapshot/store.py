"""The store's folders, its format version, and the names that point at images."""

import contextlib
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec
from blake3 import blake3
from filelock import FileLock

from snapserve import settings
from snapserve.errors import DamagedError, InputError, NotFoundError, SnapserveError
from snapserve.snapshot import leases

VERSION = 1
_LONGEST_NAME = 512
_REPLACED, _REMOVED = "replaced", "removed"


class Name(msgspec.Struct, frozen=True, omit_defaults=True):
    name: str
    image: str
    created: float
    origin: str | None = None
    """The absolute path or hub id that the image was read from."""
    refused: str | None = None
    """Why engines must not restore this image."""


class ReadOnly(InputError, OSError):
    pass


class _Format(msgspec.Struct):
    snapserve_store: int


FORMAT = msgspec.json.encode(_Format(VERSION))


def check_format(text: bytes, store: object) -> None:
    try:
        version = msgspec.json.decode(text, type=_Format).snapserve_store
    except ValueError:
        raise DamagedError(f"{store}/format is not a store's format file. Check that this is the store.") from None
    if version > VERSION:
        raise SnapserveError(f"The store {store} has format {version}, and this release reads {VERSION}. Upgrade.")


def name_file(name: str) -> str:
    return blake3(os.fsencode(name)).hexdigest(16)


def check_name(name: str) -> None:
    if not name or name != name.strip() or len(name) > _LONGEST_NAME or not name.isprintable():
        raise InputError(f"{name!r} cannot be a name. Use 1 to {_LONGEST_NAME} printable characters.")


class Store:
    """Opening a store changes nothing in it, so a read-only one can be used."""

    def __init__(self, root: str | os.PathLike[str] | None = None) -> None:
        self.root = Path(root).expanduser().absolute() if root is not None else settings.home()
        self.packs, self.images, self.scratch = self.root / "packs", self.root / "images", self.root / "scratch"
        self.views, self.memos, self.arrivals = self.root / "views", self.root / "memos", self.root / "arrivals"
        self._names, self._locks, self._format = self.root / "names", self.root / "locks", self.root / "format"
        with contextlib.suppress(FileNotFoundError):
            check_format(self._format.read_bytes(), self.root)

    @property
    def exists(self) -> bool:
        return self._format.exists()

    @property
    def nearest_folder(self) -> Path:
        """Its own, or the one that it would be made in."""
        return next(path for path in (self.root, *self.root.parents) if os.path.exists(path))

    @property
    def is_writable(self) -> bool:
        return os.access(self.nearest_folder, os.W_OK)

    def check_writable(self) -> None:
        if not self.is_writable:
            elsewhere = " To use its images from there, run `snapserve node` on it, and set SNAPSERVE_REMOTE."
            raise ReadOnly(
                f"The store {self.root} cannot be written. Set SNAPSERVE_HOME to a folder that can."
                + elsewhere * self.exists
            )

    def create(self) -> None:
        """Make the store ready for writing."""
        self.check_writable()
        folders = [self.packs, self.images, self.scratch, self.views, self.memos, self.arrivals]
        folders += [self._names, self._locks]
        # gc deletes from these folders, so they must never be someone else's. A racing creator writes `format` first.
        taken = next((folder for folder in folders if any(folder.glob("*")) and folder != self.scratch), None)
        taken = taken or next(
            (path for path in self.scratch.glob("*") if not re.fullmatch("[0-9a-f]{32}", path.name)), None
        )
        if taken and not self.exists:
            raise InputError(
                f"{self.root} is not a store, and {taken} is in the way. Set SNAPSERVE_HOME to a new folder."
            )
        self.root.mkdir(parents=True, exist_ok=True, mode=0o700)
        for folder in folders:
            folder.mkdir(exist_ok=True)
        if not self.exists:
            self.write(self._format, FORMAT)

    def write(self, path: Path, data: bytes) -> None:
        """Replace a small file in one step."""
        with contextlib.closing(leases.Draft(self.scratch)) as draft:
            draft.write(0, data)
            draft.publish(path)

    @contextlib.contextmanager
    def lock(self, topic: str, subject: str = "") -> Iterator[None]:
        """Take turns on a subject. Subjects share 256 lock files a topic, so that these never pile up."""
        self.create()
        with FileLock(self._locks / f"{topic}-{blake3(os.fsencode(subject)).hexdigest(1)}"):
            yield

    def image_ids(self) -> list[str]:
        return sorted(path.name for path in self.images.glob("*") if re.fullmatch("[0-9a-f]{64}", path.name))

    def names(self) -> list[Name]:
        found = (self._read_name(path) for path in self._names.glob("[0-9a-f]*"))
        return sorted((name for name in found if name), key=lambda name: name.name)

    def lookup(self, name: str) -> Name | None:
        return self._read_name(self._name_file(name))

    def set_name(
        self, name: str, image: str, origin: str | None = None, refused: str | None = None, *, renew: bool = False
    ) -> None:
        """Point a name at an image. With `renew`, an unchanged record gets the present time.

        The caller holds a lease on the image, so a name never points at nothing.
        """
        old = self.lookup(name)
        if old and (old.image, old.origin, old.refused) == (image, origin, refused) and not renew:
            return
        # An earlier `rm` must not count against an image that has had a name since.
        self._former_name_file(_REMOVED, image).unlink(missing_ok=True)
        if old and old.image != image:
            self._former_name_file(_REMOVED, old.image).unlink(missing_ok=True)
            self.write(self._former_name_file(_REPLACED, old.image), msgspec.json.encode(old))
        self.write(self._name_file(name), msgspec.json.encode(Name(name, image, time.time(), origin, refused)))

    def drop_name(self, name: str) -> None:
        leases.delete(self._name_file(name))

    def mark_removed(self, image: str, names: list[str]) -> None:
        """Drop an image's names, and record that it may be deleted. This writes no data, so it works on a full disk."""
        mark = self._former_name_file(_REMOVED, image)
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                os.replace(self._name_file(name), mark)
        mark.touch()
        leases.sync_folder(self._names)

    def is_marked_removed(self, image: str) -> bool:
        return self._former_name_file(_REMOVED, image).exists()

    def former_name(self, image: str) -> Name | None:
        """The last name that this image lost, if that is known."""
        for cause in (_REMOVED, _REPLACED):
            # The mark of an image that was removed without a name is empty.
            with contextlib.suppress(DamagedError):
                if name := self._read_name(self._former_name_file(cause, image)):
                    return name
        return None

    def forget_deleted_images(self) -> None:
        for cause in (_REMOVED, _REPLACED):
            for path in self._names.glob(f"{cause}-*"):
                if not (self.images / path.name.removeprefix(f"{cause}-")).exists():
                    path.unlink(missing_ok=True)

    def resolve(self, reference: str) -> str:
        """The id of the image with this name, this id or start of an id, or this origin."""
        if name := self.lookup(reference):
            return name.image
        matches = [image for image in self.image_ids() if len(reference) >= 6 and image.startswith(reference)]
        if len(matches) > 1:
            raise InputError(f"{reference} starts the ids of {len(matches)} images. Give more of the id.")
        origins = (reference, os.path.realpath(reference))
        by_age = sorted(self.names(), key=lambda name: -name.created)
        for image in matches + [name.image for name in by_age if name.origin in origins]:
            return image
        raise NotFoundError(f"The store {self.root} has no image {reference!r}. `snapserve ls` lists its images.")

    def _name_file(self, name: str) -> Path:
        return self._names / name_file(name)

    def _former_name_file(self, cause: str, image: str) -> Path:
        return self._names / f"{cause}-{image}"

    @staticmethod
    def _read_name(path: Path) -> Name | None:
        try:
            return msgspec.json.decode(path.read_bytes(), type=Name)
        except FileNotFoundError:
            return None
        except ValueError:
            raise DamagedError(f"The name record {path} is damaged. Delete that file and snapshot again.") from None
