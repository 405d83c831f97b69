"""Copying blocks between two caches, in each way that vLLM lays out its layers."""

import pytest
import torch

from snapserve.errors import DamagedError
from snapserve.migration.pages import Pages

BLOCKS, LAYERS, PAGE = 9, 3, 4096


def cache(layout, device, seed):
    whole = torch.randint(256, (LAYERS * BLOCKS * PAGE,), generator=torch.Generator().manual_seed(seed))
    whole = whole.to(device, torch.uint8)
    if layout == "block by block":
        return list(whole.view(BLOCKS, LAYERS, PAGE).unbind(1))
    return [layer.clone() if layout == "apart" else layer for layer in whole.view(LAYERS, BLOCKS, PAGE)]


@pytest.mark.parametrize("on_host", [False, True], ids=["direct", "staged"])
@pytest.mark.parametrize("layout", ["layer by layer", "block by block", "apart"])
def test_the_bytes_are_identical_afterwards_and_no_other_block_changes(device, layout, on_host):
    theirs, ours, expected = cache(layout, device, 1), cache(layout, device, 2), cache(layout, device, 2)
    source, destination = Pages(theirs), Pages(ours)
    for origins, places in (([7, 0, 3], [1, 8, 2]), ([5], [0])):
        destination.scatter(parcel := source.gather(origins, on_host), places)
        for layer, origin in zip(expected, theirs, strict=True):
            layer[places] = origin[origins]
    assert all(map(torch.equal, ours, expected))
    parcel.contents.checksums[0] = parcel.contents.checksums[0][::-1]
    with pytest.raises(DamagedError, match="1 of 1"):
        destination.scatter(parcel, [0])
    for pages in (source, destination):
        pages.rest()
