"""Runs under torchrun: `sharded_ranks.py OUTPUT_DIRECTORY DEVICE`. Each rank records the outcome of every check."""

import copy
import datetime
import gc
import json
import sys
import traceback
import warnings
import weakref
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from avkernels import StreamingDecoder, StreamingEncoder, accelerate, restore
from avkernels.integrations import patch
from avkernels.integrations.vae import layers, row_shards, wan_resampling
from tests.assertions import assert_relative_error_within, assert_same_bits
from tests.vae import wan_hosts
from tests.vae.models import FUSED, build_vae, decode, encode, make_input, make_latents, make_video

DEVICE = sys.argv[2] if __name__ == "__main__" else "cpu"
DTYPE, TOLERANCE = (torch.float32, 2e-5) if DEVICE == "cpu" else (torch.float16, 2e-2)


def build_pair(family, group=None):
    stock, sharded = (build_vae(family, DTYPE, DEVICE) for _ in range(2))
    accelerate(sharded, process_group=group or dist.group.WORLD)
    return stock, sharded


def compare_results(run, stock, sharded, x, is_sharded=True):
    """Also check that the convolutions see only a part of the frames."""
    x, heights, prepare_options = x.to(DEVICE, DTYPE), [], layers.Conv._prepare_options

    def record_height(conv, x, residual):
        if not x.is_meta:  # kernel discovery repeats the call, unsharded, on meta tensors
            heights.append(x.shape[3])
        return prepare_options(conv, x, residual)

    with mock.patch.object(layers.Conv, "_prepare_options", record_height):
        actual = run(sharded, x)
    assert_relative_error_within(actual, run(stock, x), TOLERANCE)
    patch_size = getattr(getattr(stock, "config", None), "patch_size", 1) or 1
    assert not is_sharded or max(heights) < max(actual.shape[3], x.shape[3]) // patch_size
    return actual


def check_family(family, height):
    stock, sharded = build_pair(family)
    compare_results(
        decode, stock, sharded, make_latents(3, height, 2, batch=1 if family == "hunyuan15" else 2), height > 1
    )
    compare_results(encode, stock, sharded, make_video(family, 9, height, 2), height > 1)


@torch.no_grad()
def check_original_wan_classes():
    for name in (name for name in wan_hosts.INSTALLED if name.endswith("2.1") and "comfyui" not in name):
        stock, sharded = (wan_hosts.build_vae(name).to(DEVICE, DTYPE) for _ in range(2))
        accelerate(sharded, process_group=dist.group.WORLD)
        compare_results(wan_hosts.decode_latents, stock, sharded, make_latents(3, 7, 2))
        compare_results(wan_hosts.encode_video, stock, sharded, make_video("wan21", 9, 7, 2))


def check_ranks_return_the_same_bits():
    frames = compare_results(decode, *build_pair("hunyuan"), make_latents(2, 7, 2)).cpu()
    dist.broadcast(first := frames.clone(), 0)
    assert_same_bits(frames, first)


def check_halos_from_before_the_norm():
    with mock.patch.object(layers.Conv, "should_fuse_input_norm", lambda self, norm, *sizes: norm is not None):
        compare_results(decode, *build_pair("wan22"), make_latents(3, 7, 2))


def check_eligibility_is_tested_once():
    (_, sharded), z = build_pair("wan21"), make_latents(2, 4, 2).to(DEVICE, DTYPE)
    for run in (partial(decode, sharded), StreamingDecoder(sharded, output_dtype=torch.uint8)):
        with mock.patch.object(patch, "inspect_instance", wraps=patch.inspect_instance) as inspect_instance:
            run(z)
        assert inspect_instance.call_count == 1


def check_exchanges_overlap_with_the_other_chunk():
    """Several calls of the coder, each with several chunks. A conv is launched between an exchange's start and end."""
    events, start_all_to_all, prepare_options = [], row_shards.start_all_to_all, layers.Conv._prepare_options

    def record_exchange(*args):
        wait_for_rows, start = start_all_to_all(*args), len(events)
        return lambda: events.append("overlapped" if "conv" in events[start:] else "blocking") or wait_for_rows()

    def record_conv(*args):
        events.append("conv")
        return prepare_options(*args)

    pair = build_pair("wan22")
    with (
        mock.patch.object(row_shards, "start_all_to_all", record_exchange),
        mock.patch.object(layers.Conv, "_prepare_options", record_conv),
    ):
        compare_results(decode, *pair, make_latents(20, 7, 1))
    assert events.count("overlapped") > 2 * events.count("blocking")
    compare_results(encode, *pair, make_video("wan22", 25, 7, 1))


def check_wide_upsamplers():
    with mock.patch.multiple(wan_resampling, MIN_WIDE_TF32_CHANNELS=0, can_use_tf32=lambda dtype, device: True):
        compare_results(decode, *build_pair("wan22"), make_latents(6, 7, 2))


def check_tiling():
    pair = build_pair("wan21")
    for vae in pair:
        vae.enable_tiling(48, 48, 32, 32)
    compare_results(decode, *pair, make_latents(2, 7, 3))


def check_one_frame_family():
    for action in (decode, encode):
        compare_results(action, *build_pair("qwen21"), make_input("qwen21", action, 7, 2))


def check_odd_height():
    compare_results(encode, *build_pair("wan21"), make_video("wan21", 5, 4, 2)[:, :, :, :29], is_sharded=False)


def check_streams(family):
    stock, sharded = build_pair(family)

    @torch.no_grad()
    def run_stream(stream, lengths, run_whole, vae, x):
        return run_whole(vae, x) if vae is stock else torch.cat([stream(chunk) for chunk in x.split(lengths, 2)], 2)

    run = partial(run_stream, StreamingDecoder(sharded), [2, 1, 0, 2], decode)
    compare_results(run, stock, sharded, make_latents(5, 5, 2))
    run = partial(run_stream, StreamingEncoder(sharded, return_moments=True), [3, 1, 5], encode)
    compare_results(run, stock, sharded, make_video(family, 9, 5, 2))


def check_different_inputs_raise(family):
    stock, sharded = build_pair(family)
    is_last = dist.get_rank() == 2
    with pytest.raises(ValueError, match=r"rank 0 has .*\(1, 4, 2, 4, 2\).* rank 2 has .*\(1, 4, 2, 5, 2\)"):
        decode(sharded, make_latents(2, 4 + is_last, 2).to(DEVICE, DTYPE))
    with pytest.raises(ValueError, match="must pass the same values; ranks 0 and 2 differ"):
        decode(sharded, make_latents(2, 4, 2, seed=int(is_last)).to(DEVICE, DTYPE))
    compare_results(decode, stock, sharded, make_latents(2, 6, 2))


def check_different_numbers_of_slices_raise(family):
    _, sharded = build_pair(family)
    sharded.enable_slicing()
    with pytest.raises(ValueError, match=r"rank 0 has decode of shape \(2, .* rank 1 has decode of shape \(3, "):
        decode(sharded, make_latents(1, 4, 2, batch=3)[: 2 + dist.get_rank()].to(DEVICE, DTYPE))


def check_a_streams_different_chunks_raise():
    stream, z = (
        StreamingDecoder(build_pair("wan21")[1], output_dtype=torch.uint8),
        make_latents(1, 4, 2).to(DEVICE, DTYPE),
    )
    stream(z)
    with pytest.raises(ValueError, match="every rank of process_group must make the same call"):
        stream(z[:, :, :, dist.get_rank() :])


def check_a_hook_on_one_rank(family):
    stock, sharded = build_pair(family)
    if dist.get_rank() == 1:
        sharded.decoder.mid_block.register_forward_hook(lambda *args: None)
    with pytest.warns(UserWarning, match="every rank of process_group computes the whole result"):
        compare_results(decode, stock, sharded, make_latents(2, 6, 2), is_sharded=False)


def check_gradients():
    z = make_latents(2, 6, 2).to(DEVICE, DTYPE).requires_grad_()
    expected, actual = (torch.autograd.grad(vae.decode(z).sample.sum(), z)[0] for vae in build_pair("wan21"))
    assert_relative_error_within(actual, expected, TOLERANCE, axes=())


def check_subgroup_and_copies():
    group = dist.new_group([1, 2])
    if dist.get_rank() == 0:
        with pytest.raises(TypeError, match="process_group must be a torch.distributed group that includes this rank"):
            build_pair("wan21", group)
        return
    stock, sharded = build_pair("wan21", group)
    compare_results(decode, stock, sharded, make_latents(2, 6, 2))
    if dist.get_rank() == 1:  # a copy communicates with no other rank
        compare_results(decode, stock, copy.deepcopy(sharded), make_latents(2, 6, 2), is_sharded=False)


def check_compiled_decoder(family):
    stock, sharded = build_pair(family)
    sharded.decoder = torch.compile(sharded.decoder, backend="eager")
    compare_results(decode, stock, sharded, make_latents(2, 6, 2))


def check_gradients_on_one_rank():
    stock, sharded = build_pair("wan21")
    sharded.requires_grad_(dist.get_rank() == 0)
    compare_results(lambda vae, z: vae.decode(z).sample, stock, sharded, make_latents(2, 6, 2), is_sharded=False)


def check_vmap():
    def decode_each(vae, z):
        return torch.func.vmap(partial(decode, vae))(z[:, None])[:, 0]

    compare_results(decode_each, *build_pair("wan21"), make_latents(1, 3, 2, batch=2), is_sharded=False)


def check_a_later_change_to_the_class():
    stock, sharded = build_pair("wan21")
    original = type(stock).decode
    with mock.patch.object(type(stock), "decode", lambda self, z: original(self, -z)):
        compare_results(decode, stock, sharded, make_latents(2, 6, 2))


def check_a_streams_group_cannot_change():
    (_, sharded), z = build_pair("wan21"), make_latents(1, 4, 2).to(DEVICE, DTYPE)
    (stream := StreamingDecoder(sharded, output_dtype=torch.uint8))(z)
    accelerate(sharded, process_group=dist.new_group())
    with pytest.raises(RuntimeError, match="process_group have changed"):
        stream(z)


def check_restore_releases_the_group():
    _, sharded = build_pair("wan21", group := dist.new_group())
    decode(sharded, make_latents(1, 4, 2).to(DEVICE, DTYPE))
    reference = weakref.ref(group)
    restore(sharded)
    dist.destroy_process_group(group)
    del group
    gc.collect()
    assert reference() is None


def check_unsupported_model():
    with pytest.raises(ValueError, match="AutoencoderKLCogVideoX contains none"):
        build_pair("cogvideox")


CHECKS = {f"{family}-{height}-rows": partial(check_family, family, height) for family in FUSED for height in (1, 2, 7)}
for check, families in (
    (check_streams, ("wan21", "wan22", "hunyuan15")),
    *(
        (check, ("wan21", "hunyuan"))
        for check in (
            check_different_inputs_raise,
            check_different_numbers_of_slices_raise,
            check_a_hook_on_one_rank,
            check_compiled_decoder,
        )
    ),
):
    CHECKS |= {f"{check.__name__}-{family}": partial(check, family) for family in families}
for check in (
    check_ranks_return_the_same_bits,
    check_halos_from_before_the_norm,
    check_eligibility_is_tested_once,
    check_exchanges_overlap_with_the_other_chunk,
    check_wide_upsamplers,
    check_tiling,
    check_one_frame_family,
    check_original_wan_classes,
    check_a_streams_different_chunks_raise,
    check_odd_height,
    check_gradients,
    check_gradients_on_one_rank,
    check_vmap,
    check_a_later_change_to_the_class,
    check_a_streams_group_cannot_change,
    check_restore_releases_the_group,
    check_subgroup_and_copies,
    check_unsupported_model,
):
    CHECKS[check.__name__] = check
# The other checks test host-side logic, and each further model or size on a GPU costs compiles in every rank.
CHECK_NAMES = {
    "cpu": list(CHECKS),
    "cuda": [
        "wan22-7-rows",
        "check_streams-wan22",
        "check_halos_from_before_the_norm",
        "check_ranks_return_the_same_bits",
    ],
}


def main():
    warnings.filterwarnings("ignore", "avkernels")
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=120))
    outcomes = {}
    for name in CHECK_NAMES[DEVICE]:
        try:
            CHECKS[name]()
            outcomes[name] = "passed"
        except (Exception, pytest.fail.Exception):
            outcomes[name] = traceback.format_exc()
        dist.barrier()
        Path(sys.argv[1], f"{dist.get_rank()}.json").write_text(json.dumps(outcomes))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
