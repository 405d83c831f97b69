"""What a model's own loading code can do besides copying bytes, forced with a stand-in model."""

import contextlib
from types import SimpleNamespace

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from snapserve.memory.host import HOST
from snapserve.snapshot import tensors
from snapserve.snapshot.image import Image
from snapserve.snapshot.manifest import Header, Manifest
from snapserve.snapshot.writer import ImageWriter
from tests.checkpoints import noise

pytestmark = pytest.mark.vllm


class Kernel:
    def __init__(self):
        self.table = None


class Model(torch.nn.Module):
    def __init__(self, width=300):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.empty(width, width), requires_grad=False)
        self.raw_scale = torch.nn.Parameter(torch.empty(1), requires_grad=False)
        self.owns_head, self.kernel, self.pieces = False, Kernel(), []

    def load(self):
        self.weight = torch.nn.Parameter(noise(300, 300).t(), requires_grad=False)
        self.weight.is_shuffled = True
        del self.raw_scale
        self.register_buffer("scale", torch.tensor(0.25), persistent=False)
        self.owns_head, self.compute_type, self.kernel.table = True, torch.float16, noise(4)
        self.pieces = [self.weight[:5], {"offset": 3, "bias": noise(2)}]
        return self


@pytest.fixture
def restore():
    from snapserve_vllm import restore

    return restore


def captured(model):
    from snapserve_vllm import restore, saving

    built = restore.take_inventory(Model(), "path").attributes
    return saving.capture("rank0", built, restore.take_inventory(model, "path"))


@pytest.fixture
def restored(store, restore):
    """Restores a new model, with `process` in place of vLLM's processing."""
    capture = captured(Model().load())
    with ImageWriter(store) as writer:
        writer.commit(Manifest(Header("engine", [capture.part]), capture.save(writer)), "engine")

    def run(process=None, guarded=True):
        model = Model()
        with Image.named(store, "engine") as image:
            (part,) = image.header.parts
            restore.check_as_built(part, restore.take_inventory(model, "path"))
            storages = tensors.load_apart(image, part, tensors.CPU)
            restore.install(model, part, storages)
            with restore.NoWrites(part, storages) if guarded else contextlib.nullcontext():
                if process:
                    process(model)
            restore.check(image, part, restore.take_inventory(model, "path"))
        return model

    return run


def test_flags_containers_views_and_deletions_come_back(restored):
    model, expected = restored(lambda model: model.scale.fill_(0.25)), Model().load()
    assert torch.equal(model.weight, expected.weight) and model.weight.stride() == (1, 300) and model.weight.is_shuffled
    assert (model.owns_head, model.compute_type, hasattr(model, "raw_scale")) == (True, torch.float16, False)
    assert model.pieces[0].data_ptr() == model.weight.data_ptr() and model.pieces[1]["offset"] == 3
    assert torch.equal(model.pieces[1]["bias"], noise(2)) and torch.equal(model.kernel.table, noise(4))
    assert list(model.state_dict()) == ["weight"]


SECOND_EFFECTS = {
    "writes to weight a second time": lambda model: model.weight.mul_(2),
    "scale has other values": lambda model: model.scale.mul_(2),
    "owns_head is False and was True": lambda model: setattr(model, "owns_head", False),
    r"kernel\.table is missing": lambda model: setattr(model.kernel, "table", torch.empty(4, device="meta")),
    r"pieces\[0\] is a": lambda model: model.pieces.__setitem__(0, model.pieces[0].clone()),
    "with 1 hooks": lambda model: model.register_forward_hook(print),
}


@pytest.mark.parametrize("message", SECOND_EFFECTS)
def test_processing_that_changes_the_model_again_is_caught(restored, restore, message):
    with pytest.raises(restore.Unrestorable, match=message):
        restored(SECOND_EFFECTS[message])


def test_a_write_that_goes_round_torch_is_caught_by_the_hash(restored, restore):
    with pytest.raises(restore.Unrestorable, match="weight has other values"):
        restored(lambda model: model.weight.numpy().fill(0), guarded=False)


def test_a_model_that_is_built_differently_is_a_miss(restore):
    with pytest.raises(restore.Outdated, match=r"weight is <Parameter torch.float32 \[301, 301\]>"):
        restore.check_as_built(captured(Model().load()).part, restore.take_inventory(Model(301), "path"))


def test_a_model_whose_weight_a_kernel_has_taken_needs_loading(restore):
    model = Model()
    model.weight = torch.nn.Parameter(torch.empty(0))
    assert "taken weight into memory of its own" in captured(model).part.needs_loading


def packed_model():
    model = Model().load()
    model.kernel.packed, model.kernel.counter = (noise(200, 200) + 1)[5:].t(), noise(200, 200) + 2
    model.kernel.workspace, model.kernel.garbage = torch.zeros(200, 200), torch.rand(200, 200)
    model.kernel.in_table, model.kernel.in_number = noise(200, 200) + 3, noise(200, 200) + 4
    model.kernel.pointers = torch.tensor([model.kernel.in_table[7].data_ptr()])
    model.kernel.address = model.kernel.in_number.data_ptr()
    model.kernel.sparse = torch.eye(3).to_sparse()
    return model


def test_only_what_is_large_constant_and_not_pointed_at_moves_into_the_arena(store, restore):
    from snapserve_vllm.relocation import Relocation

    first = packed_model()
    capture = captured(first)
    first.kernel.counter += 1
    capture = capture.with_written_private()
    with ImageWriter(store) as writer:
        writer.commit(Manifest(Header("engine", [capture.part]), capture.save(writer)), "engine")
    model, (offsets, size) = packed_model(), capture.part.layout()
    arena, old = torch.zeros(size, dtype=torch.uint8), StorageWeakRef(model.kernel.packed.untyped_storage())
    with Image.named(store, "engine") as image:
        relocation = Relocation(image, capture.part, restore.take_inventory(model, "path"))
        relocation.free()
        assert old.expired()
        image.load(capture.part, HOST, arena.data_ptr() + offsets)
        relocation.finish(arena.untyped_storage())
        with pytest.raises(restore.Unrestorable, match="same weights twice: weight"):
            other = packed_model()
            other.weight.data += 1
            Relocation(image, capture.part, restore.take_inventory(other, "path"))
    found = restore.take_inventory(model, "path").tensors
    moved = {
        name for name, each in found.items() if not each.is_sparse and 0 <= each.data_ptr() - arena.data_ptr() < size
    }
    assert moved == {"weight", "pieces[0]", "kernel.packed"}
    assert torch.equal(model.kernel.packed, first.kernel.packed) and torch.equal(model.pieces[0], first.pieces[0])


def test_a_tensor_is_found_on_a_short_path_after_a_long_one_has_ended_just_before_it(restore):
    """As vLLM keeps gpt-oss's scales. A view that is not found keeps its weight out of the arena."""
    scales = SimpleNamespace(weight_scale=SimpleNamespace(storage=SimpleNamespace(data=torch.ones(4))))
    config = SimpleNamespace(w1=SimpleNamespace(scale=scales))
    config.w1.owner = config
    kernel = SimpleNamespace(impl=SimpleNamespace(experts=SimpleNamespace(config=config)))
    model = torch.nn.Module()
    model.method = SimpleNamespace(kernel=kernel, quant_config=config, scales=scales)
    (found,) = restore.take_inventory(model, "path").tensors.values()
    assert found is scales.weight_scale.storage.data


def test_a_weight_that_changes_before_the_background_copy_is_not_stored(store):
    model = Model().load()
    capture = captured(model)
    model.scale.add_(1)
    with ImageWriter(store) as writer:
        capture.save(writer)
        model.weight[7, 7] += 1
        with pytest.raises(Exception, match="weight changed during the snapshot"):
            capture.save(writer)


def test_sets_at_any_depth_are_recorded_in_an_order_that_every_process_shares(restore):
    model = Model()
    # These two collide in a small set, so the one that is added first comes first.
    model.shards, model.again = {"weight": [(set(range(0, 9, 8)),)]}, {"weight": [(set(range(8, -1, -8)),)]}
    attributes = restore.take_inventory(model, "path").attributes
    assert attributes["shards"] == attributes["again"] == "{'weight': [({0, 8},)]}"


def test_only_large_tensors_are_built_without_memory():
    from snapserve_vllm.meta_tensors import LargeTensorsOnMeta

    with LargeTensorsOnMeta():
        model = Model()
    assert model.weight.is_meta and not model.raw_scale.is_meta
