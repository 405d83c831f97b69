"""Loading an image into a module that the user built."""

from collections import defaultdict

import torch

from snapserve.errors import InputError
from snapserve.memory import torch_memory
from snapserve.snapshot import capture, dtypes, slots, tensors
from snapserve.snapshot.image import Image
from snapserve.snapshot.inventory import Inventory
from snapserve.snapshot.manifest import Part
from snapserve.units import some_of

_IN_STATE_DICT = ("parameter", "buffer")


def load_into(image: Image, part: Part, module: torch.nn.Module, device: torch.device | None, strict: bool) -> None:
    inventory = Inventory(module)
    own = inventory.tensors
    # Ties that the image does not speak of, as in a checkpoint with no lm_head, are the module's to keep.
    stored = {tensor.name for tensor in part.tensors}
    covered = {id(own[name]): name for name in stored & own.keys()}
    followers = {
        path: covered[id(tensor)] for path, tensor in own.items() if path not in stored and id(tensor) in covered
    }
    rest = [path for path in own if path not in stored and path not in followers]
    _check_fit(image, part, module, inventory, rest, strict)

    target = device or next((t.device for t in own.values() if not t.is_meta and t.device.type == "cuda"), tensors.CPU)
    reused = _reusable(part, inventory, followers, device and torch_memory.resolve(device))
    loaded = tensors.views(part, tensors.load_apart(image, part, torch_memory.resolve(target), reused))

    made: dict[int, torch.Tensor] = {}
    for tensor in part.tensors:
        old, new = own.get(tensor.name), loaded[tensor.name]
        if tensor.blob in reused or (old is None and tensor.role in _IN_STATE_DICT):
            continue
        if id(new) not in made:
            made[id(new)] = _in_place_of(old, new)
        slots.put(module, tensor.name, made[id(new)], inventory.roles.get(tensor.name, tensor.role))
    for path, leader in followers.items():
        slots.put(module, path, slots.get(module, leader), inventory.roles[path])
    for path in rest:
        # As `module.to` would: whatever the image does not hold follows the weights to their device.
        if inventory.roles[path] != "attribute" and device and not own[path].is_meta and own[path].device != target:
            if id(own[path]) not in made:
                made[id(own[path])] = _in_place_of(own[path], own[path].detach().to(target))
            slots.put(module, path, made[id(own[path])], inventory.roles[path])


def _in_place_of(old: torch.Tensor | None, new: torch.Tensor) -> torch.Tensor:
    if not isinstance(old, torch.nn.Parameter):
        return new
    parameter = torch.nn.Parameter(new, old.requires_grad and (new.is_floating_point() or new.is_complex()))
    vars(parameter).update(vars(old))
    return parameter


def _check_fit(
    image: Image, part: Part, module: torch.nn.Module, inventory: Inventory, rest: list[str], strict: bool
) -> None:
    """Refuse before anything in the module is changed."""
    own, problems = inventory.tensors, []
    if reshaped := [
        f"{tensor.name} ({list(own[tensor.name].shape)} in the module, {list(tensor.shape)} in the image)"
        for tensor in part.tensors
        if tensor.role in _IN_STATE_DICT
        and tensor.name in own
        and own[tensor.name].shape != dtypes.stored_shape(tensor.dtype, tensor.shape)
    ]:
        problems.append(f"shapes differ for {some_of(reshaped)}")
    missing = [path for path in rest if inventory.roles[path] in _IN_STATE_DICT or own[path].is_meta]
    extra = [
        tensor.name
        for tensor in part.tensors
        if tensor.name not in own and (tensor.role in _IN_STATE_DICT or not slots.has_parent(module, tensor.name))
    ]
    if strict and missing:
        problems.append(f"the image has no data for {some_of(missing)}")
    if strict and extra:
        problems.append(f"the module has no place for {some_of(extra)}")
    if problems:
        advice = "Build the module as it was saved" + ("." if reshaped else ", or pass strict=False.")
        raise InputError(
            f"Image {image.id[:12]} does not fit this {type(module).__name__}: {'; '.join(problems)}. {advice}"
        )


def _reusable(
    part: Part, inventory: Inventory, followers: dict[str, str], device: torch.device | None
) -> dict[int, torch.UntypedStorage]:
    """The module's own storages that are laid out as a blob is. Loading into those needs no second copy."""
    present, storages = capture.describe(inventory, part.name)

    def layouts(part: Part) -> dict[frozenset[object], int]:
        users = defaultdict(list)
        for tensor in part.tensors:
            if tensor.name not in followers:
                users[tensor.blob].append((tensor.name, tensor.dtype, tensor.shape, tensor.stride, tensor.offset))
        return {frozenset([*found, part.blobs[blob]]): blob for blob, found in users.items()}

    own = layouts(present)
    matches = {blob: storages[own[layout]] for layout, blob in layouts(part).items() if layout in own}
    # Only memory that torch allocated: writing to a mapped file would change the user's checkpoint, or crash.
    return {
        b: s for b, s in matches.items() if device in (None, s.device) and (s.device.type == "cuda" or s.resizable())
    }
