"""The packing of frames on every backend, against a loop over the utterances."""

import pytest
import torch

from avkernels.ops.packing import pack_frames, unpack_frames
from tests.assertions import call_with_poisoned_memory


@pytest.mark.parametrize(("ends", "frame_count"), [([5, 0, 12, 9], 12), ([1100, 3], 1100), ([1], 1)], ids=str)
def test_rows_follow_each_utterance_with_its_halo_and_gap(ends, frame_count, backend, device):
    x, halo, gap = torch.arange(len(ends) * frame_count, device=device).view(len(ends), -1, 1), 3, 2
    arguments = x, x[..., 0] % 3 > 0, torch.tensor(ends, device=device), halo, gap
    packed, packing = call_with_poisoned_memory(pack_frames, *arguments)
    sources, counts, offsets = [], [], [0]
    for index, end in enumerate(ends):
        extent = min(end + halo + 1, frame_count)
        sources += [index * frame_count + min(frame, extent - 1) for frame in range(extent + gap)]
        counts += [1] * (extent - 1) + [frame_count - extent + 1] + [0] * gap
        offsets.append(len(sources))
    unused = [0] * (len(ends) * (frame_count + gap) - len(sources))
    sources, counts = sources + unused, counts + unused
    assert (packed.flatten().tolist(), packing.offsets.tolist()) == (sources, offsets)
    assert packing.mask[0].tolist() == [
        source % 3 > 0 and count > 0 for source, count in zip(sources, counts, strict=True)
    ]
    assert (packing.weights[0] * frame_count).tolist() == pytest.approx(counts)
    expected = x.minimum((x[:, 0, 0] + arguments[2] + halo)[:, None, None])
    assert torch.equal(unpack_frames(packed, packing, frame_count), expected)
