"""`pixel_values` default to the GPU, except where the caller would then raise. Without a GPU, a mock stands in."""

import copy

import pytest
import torch
from torch.utils.data import DataLoader

from avkernels import AnyResProcessor, accelerate
from avkernels.integrations.hosts.transformers import image_processors, video_processors
from avkernels.ops.processor import processor as processor_module
from tests.processor.stock import DEVICE_KEYS, LIBRARIES, NEEDS_TORCHVISION, assert_same_outputs, make_stock_processor
from tests.processor.test_accelerate import IMAGES, make_combined_processor, make_tokenizer
from tests.processor.test_videos import make_video, make_video_processor

transformers = pytest.importorskip("transformers")
pytestmark = [
    NEEDS_TORCHVISION,
    pytest.mark.usefixtures("resize_calls", "gpu_or_mock"),
    pytest.mark.filterwarnings("error:avkernels replaced nothing"),
]
_convert_tensor = torch.Tensor.to


class MockGpuTensor(torch.Tensor):
    """Host memory that refuses what a CUDA tensor refuses: NumPy, pinning, and concatenation with a CPU tensor."""

    is_cuda, is_cpu, device = True, False, torch.device("cuda", 0)

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function.__name__ in ("numpy", "__array__"):
            raise TypeError("cannot convert a CUDA tensor to NumPy")
        if function is torch.cat and not all(tensor.is_cuda for tensor in args[0]):
            raise RuntimeError("expected all tensors to be on the same device")
        return super().__torch_function__(function, types, args, kwargs)

    def cpu(self):
        return self.as_subclass(torch.Tensor)


class MockGpuFactoryMode(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in (torch.tensor, torch.as_tensor) and (device := (kwargs or {}).get("device")):
            return function(*args, **kwargs | {"device": "cpu"}).to(device)
        if function is torch.empty:
            kwargs = (kwargs or {}) | {"pin_memory": False}
        return function(*args, **kwargs or {})


def convert_mock_tensor(tensor, device=None, dtype=None, **kwargs):
    if isinstance(device, torch.dtype):
        device, dtype = None, device
    result = _convert_tensor(tensor.cpu(), dtype=dtype, **kwargs)
    return result.as_subclass(MockGpuTensor) if torch.device(device or tensor.device).type == "cuda" else result


def pin_mock_tensor(tensor):
    if tensor.is_cuda:
        raise RuntimeError("only dense CPU tensors can be pinned")
    return tensor


@pytest.fixture
def gpu_or_mock(device, monkeypatch):
    if device.type == "cuda":
        yield
        return
    resize_batch = processor_module.resize_batch

    def resize_on_mock(*args):
        batch = resize_batch(*args[:-1], torch.device("cpu"))
        return batch._replace(values=batch.values.to(args[-1]))

    for target, name, value in [
        (processor_module, "resize_batch", resize_on_mock),
        (image_processors, "resize_batch", resize_on_mock),
        (video_processors, "resize_batch", resize_on_mock),
        (video_processors, "upload_video", lambda video, device: video),
        (torch.Tensor, "to", convert_mock_tensor),
        (torch.Tensor, "pin_memory", pin_mock_tensor),
        (torch.cuda, "is_available", lambda: True),
        (torch.cuda, "current_device", lambda: 0),
        (torch.accelerator, "is_available", lambda: True),
        (torch.accelerator, "current_device_index", lambda: 0),
        (torch.accelerator, "set_device_index", lambda index: None),
    ]:
        monkeypatch.setattr(target, name, value)
    with MockGpuFactoryMode():
        yield


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
@pytest.mark.parametrize("changes", [{}, {"images_kwargs": {"do_resize": False}}], ids=["fused", "fallback"])
def test_internvl_with_only_its_image_processor_accelerated(changes, dtype):
    processor, call = make_combined_processor("internvl", "torchvision")
    expected = processor(**copy.deepcopy(call | changes))
    accelerate(processor.image_processor, dtype=dtype)
    actual = processor(**copy.deepcopy(call | changes))
    assert actual["pixel_values"].is_cpu
    assert_same_outputs(actual, expected, processor.image_processor)
    tiles = processor(**call | {"text": ["<IMG_CONTEXT>"] * 2, "videos": None})["pixel_values"]
    assert tiles.is_cuda and tiles.dtype == (dtype or torch.float32)


@pytest.mark.parametrize("source", ["tensor", "keyword", "attribute"])
@pytest.mark.parametrize("is_whole", [False, True], ids=["image_processor", "whole"])
def test_internvl_tiles_follow_frames_to_the_gpu(source, is_whole):
    processor, call = make_combined_processor("internvl", "torchvision")
    expected = processor(**call)["pixel_values"]
    if source == "tensor":
        call["videos"] = [torch.from_numpy(call["videos"][0]).to("cuda")]
    elif source == "keyword":
        call["videos_kwargs"] = {"device": "cuda"}
    else:
        processor.video_processor.device = "cuda"
    accelerate(processor if is_whole else processor.image_processor)
    actual = processor(**call)["pixel_values"]
    assert actual.is_cuda and actual.shape == expected.shape
    torch.testing.assert_close(actual[0].cpu(), expected[0])  # a tile; torchvision resizes frames differently on a GPU


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
@pytest.mark.parametrize("model", ["llava_next", "llava_onevision", "got_ocr2"])
def test_combined_processor_that_converts_tensors_to_arrays(model, dtype):
    processor, call = make_combined_processor(model, "torchvision")
    del call["return_tensors"]
    call |= {"text_kwargs": {"return_tensors": "np"}, "images_kwargs": {"return_tensors": "pt"}}
    expected = processor(**copy.deepcopy(call))["pixel_values"]
    accelerate(processor, dtype=dtype)
    torch.testing.assert_close(processor(**call)["pixel_values"], expected)


def make_other_combined_processor(model):
    """Return a processor, and the keyword arguments of a call to it."""
    names = "boi eoi audio boa eoa image_start image_end image_id_start image_id_end slice_start slice_end"
    parts = {
        "image_processor": make_stock_processor(model, "torchvision"),
        "tokenizer": make_tokenizer(**{f"{name}_token": f"<{name}>" for name in names.split()}),
    }
    token = "<boi>" if model == "gemma3" else "<image>"
    call = {"images": [IMAGES[:1], IMAGES], "text": [token, 2 * token], "padding": True, "return_tensors": "pt"}
    if model == "qwen2_vl":
        call |= {"text": ["<image><video>", 2 * token], "videos": [make_video(3, 20, 45)]}
        return transformers.Qwen2_5_VLProcessor(**parts, video_processor=make_video_processor("Qwen2VL")), call
    if model == "gemma4":
        parts |= {"feature_extractor": transformers.Gemma4AudioFeatureExtractor()}
        return transformers.Gemma4Processor(**parts, video_processor=transformers.Gemma4VideoProcessor()), call
    if model == "minicpm_v":
        return transformers.MiniCPMV4_6Processor(
            **parts, video_processor=transformers.MiniCPMV4_6VideoProcessor()
        ), call
    call |= {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 9} if model == "gemma3" else {}
    return getattr(transformers, f"{model.title()}Processor")(**parts), call


@pytest.mark.parametrize("model", ["qwen2_vl", "gemma3", "gemma4", "idefics3", "minicpm_v", "mllama"])
def test_combined_processor_counts_the_same_tokens(model, resize_calls):
    processor, call = make_other_combined_processor(model)
    expected = processor(**copy.deepcopy(call))
    assert not accelerate(processor).left
    actual = processor(**copy.deepcopy(call))
    assert len(resize_calls) == 1 + ("videos" in call)
    assert all(actual[key].is_cuda for key in actual if key.startswith("pixel_values") or key in DEVICE_KEYS)
    assert_same_outputs({key: value.cpu() for key, value in actual.items()}, expected, processor.image_processor)


@pytest.mark.parametrize("model", ["gemma4", "idefics3", "mllama"])
def test_original_code_also_puts_masks_on_the_gpu(model, resize_calls):
    processor = make_stock_processor(model, "torchvision")
    accelerate(processor)
    outputs = processor(IMAGES, resample=0, return_tensors="pt")
    assert not resize_calls and {key for key in DEVICE_KEYS if key in outputs}
    assert all(outputs[key].is_cuda for key in ("pixel_values", *DEVICE_KEYS) if key in outputs)


@pytest.mark.parametrize("requested", [None, "cpu"])
def test_video_processor_follows_the_device_argument(requested):
    processor = make_video_processor("Qwen3VL")
    accelerate(processor)
    assert processor(make_video(2, 20, 45), device=requested)["pixel_values_videos"].is_cuda == (requested is None)


def test_llava_next_video_reads_a_tile_as_an_array():
    processor = transformers.LlavaNextVideoProcessor(
        video_processor=transformers.LlavaNextVideoVideoProcessor(),
        image_processor=make_stock_processor("llava_next", "torchvision"),
        tokenizer=make_tokenizer(),
        patch_size=4,
    )
    expected = processor(images=IMAGES[0], text="<image>")
    accelerate(processor, dtype=torch.bfloat16)
    assert_same_outputs(processor(images=IMAGES[0], text="<image>"), expected, processor.image_processor)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize(("pin_memory", "worker_count"), [(False, 0), (True, 0), (False, 1), (True, 1)])
@pytest.mark.parametrize("library", LIBRARIES)
def test_dataloader_gets_cpu_tensors_if_it_pins_or_has_workers(library, pin_memory, worker_count):
    torch.zeros(1).to("cuda")  # a forked worker cannot use CUDA after this
    stock, accelerated = (make_stock_processor("llava_next", library) for _ in range(2))
    accelerate(accelerated)

    def collate_images(images):
        processors = (accelerated, AnyResProcessor.from_processor(stock))
        return [dict(processor(images, return_tensors="pt")) for processor in processors]

    options = {"num_workers": 1, "multiprocessing_context": "fork", "timeout": 60} if worker_count else {}
    (batches,) = DataLoader(IMAGES, 2, collate_fn=collate_images, pin_memory=pin_memory, **options)
    for actual in batches:
        assert actual["pixel_values"].is_cuda == (not pin_memory and not worker_count)
        actual["pixel_values"] = actual["pixel_values"].cpu()
        assert_same_outputs(actual, stock(IMAGES, return_tensors="pt"), stock)


def test_pinning_dataloader_with_a_dataset_that_runs_a_combined_processor():
    processor, call = make_combined_processor("internvl", "torchvision")
    expected = processor(**call)["pixel_values"]
    accelerate(processor)

    class VideoDataset(torch.utils.data.Dataset):
        def __getitem__(self, index):
            return processor(**call)["pixel_values"]

    (actual,) = DataLoader(VideoDataset(), sampler=[0], pin_memory=True)
    torch.testing.assert_close(actual[0], expected)
    assert processor(**call)["pixel_values"].is_cuda
