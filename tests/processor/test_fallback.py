"""Whenever the stock image processor accepts a call, the accelerated one returns the same structure and pixels."""

import base64
import io

import numpy as np
import pytest
import torch
from PIL import Image

from avkernels import accelerate
from avkernels.integrations.hosts.transformers import image_processors
from avkernels.ops.processor import planning
from tests.processor.stock import ALL_MODELS, LIBRARIES, get_level_tolerance, make_noise, make_stock_processor

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore")

RGB = make_noise(21, 34)
RGBA = np.dstack([RGB, make_noise(21, 34, 1)[..., 0]])
IMAGES = [Image.fromarray(RGB), Image.fromarray(make_noise(50, 44))]
TENSOR = torch.from_numpy(RGB).permute(2, 0, 1)
SQUARE = {"height": 12, "width": 12}


def make_image_in_mode(mode, **info):
    image = Image.frombytes(mode, (34, 21), make_noise(42, 34).tobytes())
    if mode in ("P", "PA"):
        image.putpalette(make_noise(1, 256).tobytes())
    image.info.update(info)
    return image


def list_inputs(directory):
    from torchvision import tv_tensors

    Image.fromarray(RGB).save(directory / "rgb.png")
    Image.fromarray(RGBA).save(directory / "rgba.png")
    Image.fromarray(RGB[..., 0].astype(np.uint16) * 257).save(directory / "16bit.png")
    (exif := Image.Exif())[0x0112] = 6
    for name in ("rotated.jpg", "rotated.tiff"):
        Image.fromarray(RGB).save(directory / name, exif=exif)
    IMAGES[0].save(directory / "frames.gif", save_all=True, append_images=[IMAGES[0].rotate(180)])
    files = {path.name: path.read_bytes() for path in directory.iterdir()}
    inputs = {f"path {name}": lambda name=name: str(directory / name) for name in files}
    inputs |= {f"opened {name}": lambda data=data: [Image.open(io.BytesIO(data))] * 2 for name, data in files.items()}
    values = {f"mode {mode}": make_image_in_mode(mode) for mode in Image.MODES}
    values |= {f"shape {shape}": make_noise(30, 30).ravel()[: np.prod(shape)].reshape(shape) for shape in SHAPES}
    values |= {f"nested {shape}": [[values[f"shape {shape}"]]] for shape in SHAPES}
    values |= {
        f"array {dtype}": RGB.astype(dtype) for dtype in ("int64", "int16", "uint16", "float32", "float64", "bool")
    }
    values |= {
        f"tensor {dtype}": TENSOR.to(dtype) for dtype in (torch.uint8, torch.int32, torch.float16, torch.float32)
    }
    values |= {
        "base64": base64.b64encode(files["rgb.png"]).decode(),
        "transparent index": make_image_in_mode("P", transparency=3),
        "transparent color": make_image_in_mode("RGB", transparency=tuple(RGB[0, 0].tolist())),
        "pillow 1x1": Image.fromarray(RGB[:1, :1]),
        "pillow 3x3": Image.fromarray(RGB[:3, :3]),
        "unit range": RGB / 255,
        "rgba array": RGBA,
        "rgba tensor": torch.from_numpy(RGBA).permute(2, 0, 1),
        "reversed array": RGB[::-1, :, ::-1],
        "masked array": np.ma.masked_less(RGB, 9),
        "expanded tensor": TENSOR[:1].expand(3, -1, -1),
        "negative view": torch._neg_view(TENSOR),
        "tensor subclass": tv_tensors.Image(TENSOR),
        "meta tensor": TENSOR.to("meta"),
        "requires_grad": TENSOR.float().requires_grad_(),
        "list of tensors": [TENSOR, TENSOR[:, :9], TENSOR.permute(1, 2, 0), TENSOR[0]],
        "list of tensor batches": [TENSOR[None], torch.stack([TENSOR, TENSOR])],
        "tuple": tuple(IMAGES),
        "mixed forms": [IMAGES[1], RGB, TENSOR],
        "mixed dtypes": [RGB, RGB.astype("float32")],
        "samples": [IMAGES, [], [RGB]],
        "first sample empty": [[], IMAGES],
        "last sample empty": [IMAGES, []],
        "list of batches": [RGB[None], np.stack([RGB, RGB])],
        "empty list": [],
        "empty samples": [[]],
    }
    return inputs | {name: lambda value=value: value for name, value in values.items()}


SHAPES = [(1, 1, 3), (3, 1, 1), (3, 9, 3), (1, 9, 3), (4, 9, 3), (3, 9, 4), (9, 8, 1), (9, 8, 2), (9, 8), (1, 9, 8, 3)]
SHAPES += [(2, 3, 9, 8)]
SETTINGS = {
    "return_tensors": [None, "np", transformers.TensorType.PYTORCH, transformers.TensorType.NUMPY],
    "do_resize": [False, None],
    "size": [12, SQUARE, [12, 12], {"shortest_edge": 12}, {"height": 12, "width": 24}, {"longest_edge": 31}],
    "crop_size": [None, 12, 24, 48],
    "do_center_crop": [False, True],
    "default_to_square": [False, True],
    "resample": [0, 2, 3, Image.Resampling.LANCZOS, "bicubic", np.int64(3)],
    "do_rescale": [False, None],
    "rescale_factor": [1, 0.01, -0.01],
    "do_normalize": [False, None],
    "image_mean": [0.5, [0.5], [2.0, -1.0, 0.5], np.float32([0.2, 0.4, 0.6])],
    "image_std": [0.5, (-0.5, 0.5, 1.0)],
    "do_pad": [False, True, None],
    "pad_size": [SQUARE],
    "do_convert_rgb": [False, None],
    "data_format": ["channels_first", "channels_last"],
    "input_data_format": ["channels_first", "channels_last"],
    "device": ["cpu", torch.device("cpu"), "meta"],
    "disable_grouping": [False, True],
    "image_seq_length": [7],
    "image_grid_pinpoints": [[[48, 72]], [(24, 24), (48, 24)], [[30, 50]]],
    "crop_to_patches": [False, None],
    "min_patches": [0, 3, 13],
    "max_patches": [0, 1, 2],
    "min_pixels": [1, 4000],
    "max_pixels": [10, 700],
    "patch_size": [1, 3],
    "temporal_patch_size": [1, 3],
    "merge_size": [1, 3],
    "do_pan_and_scan": [False, None],
    "pan_and_scan_min_crop_size": [1, 21, 22],
    "pan_and_scan_max_num_crops": [0, 1],
    "pan_and_scan_min_ratio_to_activate": [1.0, 2.0],
    "max_soft_tokens": [71, 140],
    "pooling_kernel_size": [2],
    "do_image_splitting": [False, None],
    "max_image_size": [{"longest_edge": 13}, {"longest_edge": 60}],
    "return_row_col_info": [False],
    "max_slice_nums": [0, 1, 9],
    "scale_resolution": [9, 40],
    "slice_mode": [False],
    "downsample_mode": ["4x", "2x"],
    "use_image_id": [False],
    "max_image_tiles": [1, 6],
}
COMBINED_SETTINGS = [
    {"do_pad": False, "return_tensors": None},
    {"do_pad": False, "return_tensors": "np"},
    {"do_rescale": False, "do_normalize": False},
    {"rescale_factor": 1, "do_normalize": False},
    {"unknown_keyword": 1},
    {"dtype": torch.float16},
]


def assert_same_structure(actual, expected, level_tolerance):
    assert type(actual) is type(expected)
    if isinstance(expected, list | tuple) or getattr(expected, "dtype", None) == np.dtype(object):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_same_structure(actual_item, expected_item, level_tolerance)
    elif isinstance(expected, torch.Tensor | np.ndarray):
        actual, expected = torch.as_tensor(actual), torch.as_tensor(expected)
        assert actual.requires_grad == expected.requires_grad
        if expected.is_floating_point() and expected.numel() and not expected.is_meta:
            # Every test image spans all 256 levels, or is too small for the weights' rounding to matter.
            level = (expected.max() - expected.min()).nan_to_num().item() / 255
            tolerance = {"rtol": 1e-5, "atol": level * (1.15 * level_tolerance + 1e-3), "equal_nan": True}
            torch.testing.assert_close(actual.cpu(), expected, **tolerance)
        else:
            torch.testing.assert_close(actual.to(expected.device), expected, rtol=0, atol=0)
    else:
        assert actual == expected


def compare_calls(stock, accelerated, call, label):
    """Return whether the stock processor accepts `call`, and if so assert that the accelerated one agrees."""
    try:
        expected = call(stock)
    except Exception:
        return False
    try:
        actual = call(accelerated)
        assert type(actual) is type(expected) and list(actual) == list(expected)
        for key, value in expected.items():
            assert_same_structure(actual[key], value, get_level_tolerance(stock))
    except Exception as error:
        error.add_note(f"case: {label}")
        raise
    return True


def make_processor_pair(family, library, **options):
    stock, accelerated = make_stock_processor(family, library), make_stock_processor(family, library)
    assert accelerate(accelerated, **options).replaced
    return stock, accelerated


@pytest.mark.parametrize(
    "kwargs",
    [
        {},
        {"do_convert_rgb": False, "do_rescale": False, "do_normalize": True},
        {"input_data_format": "channels_last", "return_tensors": None},
    ],
    ids=["defaults", "no_conversion", "channels_last"],
)
@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("family", ALL_MODELS)
def test_every_input_form(family, library, kwargs, resize_calls, tmp_path):
    pair, kwargs = make_processor_pair(family, library), {"return_tensors": "pt"} | kwargs
    accepted_count = sum(
        compare_calls(*pair, lambda processor, make=make_input: processor(make(), **kwargs), name)
        for name, make_input in list_inputs(tmp_path).items()
    )
    assert 10 < len(resize_calls) < accepted_count


@pytest.mark.parametrize("as_attributes", [False, True], ids=["keywords", "attributes"])
@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("family", ALL_MODELS)
def test_every_setting(family, library, as_attributes, resize_calls):
    names, accepted_count = make_stock_processor(family, library).valid_kwargs.__annotations__, 0
    for settings in [{name: value} for name in names for value in SETTINGS[name]] + COMBINED_SETTINGS:

        def call_processor(processor, settings={"return_tensors": "pt"} | settings):  # noqa: B006, B008
            if as_attributes:
                vars(processor).update(settings)
            return processor([IMAGES, IMAGES[1:]], **({} if as_attributes else settings))

        accepted_count += compare_calls(*make_processor_pair(family, library), call_processor, settings)
    assert 20 < len(resize_calls) < accepted_count


@pytest.mark.parametrize("library", LIBRARIES)
def test_keyword_and_extra_positional_arguments(library, resize_calls):
    pair = make_processor_pair("llava_next", library)
    assert compare_calls(*pair, lambda processor: processor.preprocess(images=IMAGES), "keyword")
    assert len(resize_calls) == 1
    for processor in pair:
        with pytest.raises(TypeError, match="multiple values"):
            processor(IMAGES, False)


def test_replaced_fetch_images_sees_every_tensor(resize_calls):
    pair = make_processor_pair("qwen2_vl", "torchvision")
    for processor in pair:
        processor.fetch_images = lambda images: images[::-1]
    assert compare_calls(*pair, lambda processor: processor([TENSOR, TENSOR[:, :9]]), "reversed")
    assert len(resize_calls) == 1


def test_float64_default_dtype(resize_calls):
    pair = make_processor_pair("llava_next", "torchvision")
    torch.set_default_dtype(torch.float64)
    try:
        assert compare_calls(*pair, lambda processor: processor(IMAGES, do_normalize=False), "float64")
    finally:
        torch.set_default_dtype(torch.float32)


def test_image_above_the_intermediate_pixel_limit(resize_calls, monkeypatch):
    monkeypatch.setattr(planning, "MAX_INTERMEDIATE_PIXELS", 1000)
    planning.plan_batch.cache_clear()
    assert compare_calls(*make_processor_pair("llava_next", "torchvision"), lambda processor: processor(IMAGES), "tall")
    assert not resize_calls


@pytest.mark.parametrize("image", [RGB, RGB.astype("float32")], ids=["fused", "fallback"])
@pytest.mark.parametrize(("dtype", "array_dtype"), [(torch.bfloat16, "float32"), (torch.float16, "float16")])
def test_dtype_and_device_do_not_depend_on_the_input(image, dtype, array_dtype, device, resize_calls):
    _, processor = make_processor_pair("llava_next", "torchvision", dtype=dtype)
    for tensor in (processor(image, return_tensors="pt")["pixel_values"], *processor(image)["pixel_values"]):
        assert (tensor.dtype, tensor.device.type) == (dtype, device.type)
    assert processor(image, return_tensors="np")["pixel_values"].dtype == array_dtype


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("dtype", [None, torch.float32])
def test_cpu_runs_the_original_code(library, dtype, monkeypatch):
    monkeypatch.delattr(image_processors, "resize_batch")
    expected, actual = (
        processor(IMAGES, device="cpu", return_tensors="pt")
        for processor in make_processor_pair("internvl", library, dtype=dtype)
    )
    assert torch.equal(actual["pixel_values"], expected["pixel_values"])
