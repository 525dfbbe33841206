"""accelerate() on the Qwen-VL video processors."""

import operator

import numpy as np
import pytest
import torch
from PIL import Image

from avkernels import accelerate, use_backend
from tests.assertions import assert_same_bits, make_cropped_view, make_offset_view, poison_memory
from tests.processor.stock import NEEDS_TORCHVISION, assert_same_outputs, make_noise
from tests.processor.test_fallback import compare_calls

transformers = pytest.importorskip("transformers")
pytestmark = [NEEDS_TORCHVISION, pytest.mark.filterwarnings("ignore")]

VIDEO_MODELS = ("Qwen2VL", "Qwen3VL")


def make_video(frame_count, height, width):
    return np.stack([make_noise(height, width, frame) for frame in range(frame_count)])


def make_video_processor(model, **settings):
    size = {"shortest_edge": 150, "longest_edge": 500 if model == "Qwen2VL" else 2000}
    defaults = {"size": size, "patch_size": 6, "do_sample_frames": False, "cap_pixels_per_frame": False}
    return getattr(transformers, f"{model}VideoProcessor")(**defaults | settings)


def make_processor_pair(model, **settings):
    stock, accelerated = make_video_processor(model, **settings), make_video_processor(model, **settings)
    assert accelerate(accelerated).replaced
    return stock, accelerated


@pytest.mark.parametrize(("model", "frames_per_patch"), [("Qwen2VL", 2), ("Qwen3VL", 3)])
def test_ragged_videos(backend, device, resize_calls, model, frames_per_patch):
    stock, accelerated = make_processor_pair(model, temporal_patch_size=frames_per_patch)
    videos = [make_video(3, 20, 45), make_video(4, 13, 9)]
    with poison_memory(), use_backend(backend):
        actual = accelerated(videos, return_tensors="pt")
    assert resize_calls and actual["pixel_values_videos"].device.type == device.type
    assert_same_outputs(actual, stock(videos, return_tensors="pt"), stock)


def test_views(backend, device, resize_calls):
    stock, accelerated = make_processor_pair("Qwen2VL")
    video = torch.from_numpy(make_video(5, 13, 14)).to(device).permute(0, 3, 1, 2)
    planar = video.contiguous()
    views = [
        video[1::2],
        make_offset_view(planar[:2], 1),
        make_cropped_view(planar[:1]),
        planar[:1].expand(3, -1, -1, -1),
    ]
    with poison_memory(), use_backend(backend):
        actual = accelerated(views, return_tensors="pt")
    assert resize_calls
    assert_same_outputs(actual, stock([view.cpu() for view in views], return_tensors="pt"), stock)


@pytest.mark.hopper
def test_more_than_two_billion_outputs():
    processor = transformers.Qwen2VLVideoProcessor(cap_pixels_per_frame=False)
    accelerate(processor, dtype=torch.bfloat16)
    video = torch.randint(256, (1700, 3, 500, 900), dtype=torch.uint8, device="cuda")
    rows, expected = (processor(each, return_tensors="pt")["pixel_values_videos"] for each in (video, video[-2:]))
    assert min(video.numel(), rows.numel()) > 2**31
    assert_same_bits(rows[-len(expected) :], expected)


@pytest.mark.parametrize("model", VIDEO_MODELS)
def test_cached_arguments_follow_metadata_and_settings(model, resize_calls):
    pair, video = make_processor_pair(model, do_sample_frames=True, fps=2), make_video(12, 13, 14)
    for source_fps, patch_size in ((2.0, 6), (4.0, 6), (4.0, 4)):
        metadata = {"total_num_frames": 12, "fps": source_fps}
        for processor in pair:
            processor.patch_size = patch_size
            with pytest.raises(Exception, match="frame_rate"):
                processor(video, video_metadata=metadata | {"frame_rate": 1}, return_metadata=True, return_tensors="pt")
        expected, actual = (
            each(video, video_metadata=metadata, return_metadata=True, return_tensors="pt") for each in pair
        )
        (expected_metadata,), (actual_metadata,) = expected.pop("video_metadata"), actual.pop("video_metadata")
        assert list(actual_metadata.frames_indices) == list(expected_metadata.frames_indices)
        assert_same_outputs(actual, expected, pair[0])
    assert len(resize_calls) == 3


def test_replaced_sample_frames_is_called(resize_calls):
    pair = make_processor_pair("Qwen2VL", do_sample_frames=True)
    for indices in ([0, 2], [3, 1, 1]):
        for processor in pair:
            processor.sample_frames = lambda metadata, indices=indices, **kwargs: indices
        assert compare_calls(*pair, lambda processor: processor(make_video(4, 13, 14), return_tensors="pt"), indices)
    assert len(resize_calls) == 2


@pytest.mark.gpu
@pytest.mark.parametrize("model", VIDEO_MODELS)
def test_released_settings(model):
    stock, accelerated = (getattr(transformers, f"{model}VideoProcessor")(do_sample_frames=False) for _ in range(2))
    accelerate(accelerated)
    video = make_video(7, 480, 854)
    expected, planar = stock(video, return_tensors="pt"), torch.from_numpy(video).permute(0, 3, 1, 2).contiguous()
    for form in (video, planar, planar.cuda(), torch.from_numpy(video).cuda()):
        assert_same_outputs(accelerated(form, return_tensors="pt"), expected, stock)
    assert_same_outputs(accelerated(video, return_tensors="pt", device="cuda"), expected, stock)
    assert accelerated(video, return_tensors="pt", device="cpu")["pixel_values_videos"].is_cpu


@pytest.mark.parametrize("model", VIDEO_MODELS)
def test_every_input_form_and_setting(model, resize_calls):
    video = make_video(5, 24, 36)
    planar = torch.from_numpy(video).permute(0, 3, 1, 2)
    inputs = [video, video[None], video[:1], video[:, ::2], planar, planar.contiguous(), planar.numpy(), planar.float()]
    inputs += [
        list(video),
        list(map(Image.fromarray, video)),
        [video, planar],
        video[:, :3],
        video[:, :4],
        video[..., :1],
    ]
    inputs += [np.concatenate([video, video[..., :1]], 3), [Image.fromarray(frame).convert("L") for frame in video]]
    metadata = [{"total_num_frames": 5, "fps": 4.0}]
    settings = [
        {"return_tensors": None},
        {"return_tensors": "np"},
        {"do_resize": False},
        {"do_resize": False, "patch_size": 4, "merge_size": 1},
        {"do_normalize": False},
        {"do_normalize": False, "do_rescale": False},
        {"do_convert_rgb": False},
        {"input_data_format": "channels_last"},
        {"resample": 0},
        {"resample": 1},
        {"resample": 2},
        {"device": "cpu"},
        {"min_pixels": 900, "max_pixels": 1000},
        {"do_center_crop": True, "crop_size": 12},
        {"cap_pixels_per_frame": True, "max_video_tokens": 2},
        {"do_sample_frames": True, "fps": 2, "video_metadata": metadata},
    ]
    pair, accepted_count = make_processor_pair(model), 0
    for index, (form, kwargs) in enumerate([(form, {}) for form in inputs] + [(video, each) for each in settings]):
        call = operator.methodcaller("__call__", form, **{"return_tensors": "pt"} | kwargs)
        accepted_count += compare_calls(*pair, call, index)
    assert 18 < len(resize_calls) < accepted_count
