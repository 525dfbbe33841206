"""The forms of `images` that AnyResProcessor accepts, and the errors for the others."""

import contextlib
import io
import tarfile
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image, ImageFile

from avkernels import AnyResProcessor
from avkernels.ops.processor import upload
from tests.assertions import assert_same_bits
from tests.processor.stock import assert_same_outputs, make_noise, make_stock_processor

PROCESSOR = AnyResProcessor("internvl", size=24, image_mean=0.5, image_std=0.25, max_patches=4)
IMAGE = make_noise(37, 52)


def compute_tiles(images, **settings):
    return PROCESSOR(images, **settings)["pixel_values"]


@pytest.fixture(autouse=True)
def use_small_strips(monkeypatch):
    monkeypatch.setattr(upload, "_STRIP_BYTES", 1000)


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "PA", "RGBA", "RGBX", "CMYK", "YCbCr", "HSV", "I", "I;16", "F"])
def test_pillow_modes(mode):
    image = Image.fromarray(np.dstack([IMAGE, make_noise(37, 52, 1)[..., 0]]))
    image = (image if mode.endswith("A") else image.convert("L" if mode == "I;16" else "RGB")).convert(mode)
    processor = make_stock_processor("llava_next")
    actual = AnyResProcessor.from_processor(processor)(image)
    assert_same_outputs(actual, processor(image, return_tensors="pt"), processor)


def test_a_transparent_palette_entry():
    image = Image.fromarray(IMAGE).quantize(4)
    image.info["transparency"] = 1
    processor = make_stock_processor("llava_next")
    actual = AnyResProcessor.from_processor(processor)(image)
    assert_same_outputs(actual, processor(image, return_tensors="pt"), processor)


@pytest.mark.parametrize(("transparency", "transparent_color"), [("ignore", IMAGE[:20]), ("white", 255)])
def test_transparency(transparency, transparent_color):
    rgba, expected = np.dstack([IMAGE, np.full_like(IMAGE[..., 0], 255)]), IMAGE.copy()
    rgba[:20, :, 3], expected[:20] = 0, transparent_color
    assert_same_bits(compute_tiles(Image.fromarray(rgba), transparency=transparency), compute_tiles(expected))


def test_an_undecoded_file_given_twice():
    Image.fromarray(IMAGE).save(file := io.BytesIO(), "PNG")
    image = Image.open(file)
    assert_same_bits(compute_tiles([image, image]), compute_tiles([IMAGE, IMAGE]))


def encode_image(array, image_format):
    Image.fromarray(array).save(buffer := io.BytesIO(), image_format)
    return buffer.getvalue()


class TarMemberFile(tarfile.ExFileObject):
    def fileno(self):
        """Pillow 13.1 does not handle the AttributeError of tarfile's own method."""
        raise io.UnsupportedOperation


def open_tar_members(files, path):
    with tarfile.open(path, "w") as archive:
        for index, data in enumerate(files):
            member = tarfile.TarInfo(str(index))
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    with tarfile.open(path) as archive:
        yield [Image.open(TarMemberFile(archive, member)) for member in archive.getmembers()]


def open_zip_members(files, path):
    with zipfile.ZipFile(path, "w") as archive:
        for index, data in enumerate(files):
            archive.writestr(str(index), data)
    with zipfile.ZipFile(path) as archive:
        yield [Image.open(archive.open(name)) for name in archive.namelist()]


def open_one_buffer_repeatedly(files, path):
    buffer = io.BytesIO(files[0])
    yield [Image.open(buffer) for _ in files]


def open_one_descriptor_repeatedly(files, path):
    path.write_bytes(files[0])
    with open(path, "rb") as file:
        yield [Image.open(io.FileIO(file.fileno(), closefd=False)) for _ in files]


def open_frames_of_one_file(files, path):
    first, *others = (Image.open(io.BytesIO(data)) for data in files)
    first.save(path, "TIFF", save_all=True, append_images=others)
    with open(path, "rb") as file:
        frames = [Image.open(file) for _ in files]
        for index, frame in enumerate(frames):
            frame.seek(index)
        yield frames


@pytest.fixture
def load_threads(monkeypatch):
    """Record the thread in which each lazily opened image starts to read its pixels."""
    threads, load_prepare = [], ImageFile.ImageFile.load_prepare

    def record_thread(image):
        threads.append(threading.current_thread())
        load_prepare(image)

    monkeypatch.setattr(ImageFile.ImageFile, "load_prepare", record_thread)
    return threads


@pytest.mark.parametrize("image_format", ["JPEG", "BMP"])
@pytest.mark.parametrize(
    "open_images",
    [
        open_tar_members,
        open_zip_members,
        open_one_buffer_repeatedly,
        open_one_descriptor_repeatedly,
        open_frames_of_one_file,
    ],
)
def test_images_that_share_a_file_load_in_the_calling_thread(open_images, image_format, tmp_path, load_threads):
    files = [encode_image(make_noise(200, 240, seed), image_format) for seed in range(16)]
    open_images = contextlib.contextmanager(open_images)
    with open_images(files, tmp_path / "images") as images:
        expected = [np.array(image.convert("RGB")) for image in images]
    with open_images(files, tmp_path / "images") as images:
        load_threads.clear()
        actual = upload.decode_images(images, "ignore", use_threads=True)
    assert load_threads == [threading.current_thread()] * len(files)
    np.testing.assert_array_equal(actual, expected)
    with open_images(files, tmp_path / "images") as images:
        assert_same_bits(compute_tiles(images), compute_tiles(expected))


def test_images_with_independent_files_load_in_worker_threads(tmp_path, load_threads):
    (path := tmp_path / "image.bmp").write_bytes(data := encode_image(IMAGE, "BMP"))
    images = [Image.open(path), Image.open(path), Image.open(io.BytesIO(data)), Image.open(io.BytesIO(data))]
    np.testing.assert_array_equal(upload.decode_images(images, "ignore", use_threads=True), [IMAGE] * 4)
    assert len(load_threads) == 4 and threading.current_thread() not in load_threads


def test_lazy_tensor_views(backend, device):
    image = torch.from_numpy(IMAGE[:9, :11]).to(device)
    assert_same_bits(compute_tiles(torch._neg_view(image)), compute_tiles(-image))
    zeros = torch._efficientzerotensor(image.shape, dtype=torch.uint8, device=device)
    assert_same_bits(compute_tiles(zeros), compute_tiles(torch.zeros_like(image)))


@pytest.mark.parametrize(
    "form",
    [
        Image.fromarray,
        torch.from_numpy,
        np.asfortranarray,
        lambda image: np.ascontiguousarray(image.transpose(2, 0, 1)),
        lambda image: torch.from_numpy(image).permute(2, 0, 1).contiguous(),
        lambda image: image[::-1, ::-1, ::-1].copy()[::-1, ::-1, ::-1],
        lambda image: np.frombuffer(image.tobytes(), np.uint8).reshape(image.shape),
        lambda image: np.pad(image, 2)[2:-2, 2:-2, 2:-2],
        lambda image: image[None],
        lambda image: ([], (image,)),
    ],
)
def test_forms_of_one_image(form):
    assert_same_bits(compute_tiles(form(IMAGE)), compute_tiles(IMAGE))


def test_grey_arrays(device):
    grey = IMAGE[..., 0]
    expected = compute_tiles(np.dstack([grey] * 3))
    for image in (grey, grey[None], grey[..., None], torch.from_numpy(grey).to(device)):
        assert_same_bits(compute_tiles(image), expected)


def test_mixed_batch(device):
    arrays = [make_noise(20, 30), make_noise(50, 12), make_noise(8, 8), make_noise(8, 8, 1)]
    mixed = [Image.fromarray(arrays[0]), torch.from_numpy(arrays[1]).to(device), np.stack(arrays[2:])]
    assert_same_bits(compute_tiles(mixed), torch.cat([compute_tiles(array) for array in arrays]))


@pytest.mark.parametrize("shape", [(3, 20, 3), (1, 20, 3), (3, 20, 1), (1, 1, 3)])
def test_an_ambiguous_layout_needs_input_data_format(shape):
    image = make_noise(9, 20).reshape(-1)[: np.prod(shape)].reshape(shape)
    with pytest.raises(ValueError, match="input_data_format"):
        compute_tiles(image)
    for layout, last in (("channels_last", image), ("channels_first", image.transpose(1, 2, 0))):
        expected = compute_tiles(Image.fromarray(last[..., 0] if last.shape[2] == 1 else last))
        assert_same_bits(compute_tiles(image, input_data_format=layout), expected)


def make_huge_unloaded_image():
    image = Image.new("RGB", (1, 1))
    image._size = (20_000, 20_000)
    return image


@pytest.mark.parametrize(
    ("images", "settings", "error", "message"),
    [
        ([], {}, ValueError, "at least one"),
        ([[]], {}, ValueError, "at least one"),
        ("cat.png", {}, TypeError, r"images\[0\] must be a Pillow image"),
        ([IMAGE, None], {}, TypeError, r"images\[1\]"),
        (IMAGE / 255, {}, TypeError, "uint8"),
        (torch.zeros(3, 8, 8), {}, TypeError, "uint8"),
        (torch.zeros(3, 8, 8, dtype=torch.uint8, device="meta"), {}, TypeError, "meta"),
        (torch.zeros(3, 8, 8, dtype=torch.uint8).to_sparse(), {}, TypeError, "sparse"),
        (torch.zeros(3, 0, 8, dtype=torch.uint8), {}, ValueError, "0 x 8"),
        (np.zeros((8, 8, 4), np.uint8), {}, ValueError, "RGBA"),
        (np.zeros(8, np.uint8), {}, ValueError, r"\(H, W, C\)"),
        (IMAGE, {"input_data_format": "channels_first"}, ValueError, "input_data_format"),
        (IMAGE[:0], {}, ValueError, "0 x 52"),
        (np.broadcast_to(np.uint8(0), (20_000, 20_000, 3)), {}, ValueError, "134,217,728 pixels"),
        (make_huge_unloaded_image(), {}, ValueError, "134,217,728 pixels"),
        (Image.new("L", (8, 8)), {"do_convert_rgb": False}, ValueError, "do_convert_rgb"),
        (IMAGE, {"device": "meta"}, ValueError, "device"),
    ],
)
def test_invalid_images_raise(images, settings, error, message):
    with pytest.raises(error, match=message):
        compute_tiles(images, **settings)


def test_square_side_above_limit_raises():
    processor = AnyResProcessor.from_processor(make_stock_processor("llava_onevision"))
    with pytest.raises(ValueError, match="32,768"):
        processor([[IMAGE, make_noise(2, 40_000)]])


@pytest.mark.gpu
def test_call_does_not_synchronize():
    images = [IMAGE, Image.fromarray(IMAGE), torch.from_numpy(IMAGE), torch.from_numpy(IMAGE).cuda()]
    expected = compute_tiles(images)
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual = compute_tiles(images)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same_bits(actual, expected)


@pytest.mark.gpu
def test_threads_on_their_own_streams():
    def process_on_new_stream(seed):
        with torch.cuda.stream(torch.cuda.Stream()):
            return [compute_tiles(make_noise(90, 70, seed)).cpu() for _ in range(10)][-1]

    with ThreadPoolExecutor(4) as pool:
        for seed, actual in enumerate(list(pool.map(process_on_new_stream, range(4)))):
            assert_same_bits(actual, compute_tiles(make_noise(90, 70, seed)).cpu())


@pytest.mark.gpu
def test_first_call_in_a_new_thread():
    """The allocators have free blocks, so no PyTorch call needs to make the CUDA context current in that thread."""
    image = torch.from_numpy(IMAGE).cuda()
    expected = compute_tiles(image).cpu()
    with ThreadPoolExecutor(1) as pool:
        assert_same_bits(pool.submit(compute_tiles, image).result().cpu(), expected)


@pytest.mark.gpu
def test_graph_replay_reads_the_new_pixels():
    image = torch.from_numpy(IMAGE).cuda()
    compute_tiles(image)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        actual = compute_tiles(image)
    image.random_(256)
    expected = compute_tiles(image)
    compute_tiles(make_noise(11, 90))
    graph.replay()
    assert_same_bits(actual, expected)


@pytest.mark.gpu
def test_more_images_than_a_grid_has_rows():
    images = torch.randint(256, (65537, 3, 5, 6), dtype=torch.uint8, device="cuda")
    assert_same_bits(compute_tiles(images, max_patches=1)[-2:], compute_tiles(images[-2:], max_patches=1))


@pytest.mark.gpu
def test_caught_out_of_memory_error_leaks_nothing():
    expected, allocated_bytes = compute_tiles(IMAGE).cpu(), torch.cuda.memory_allocated()
    with pytest.raises(torch.OutOfMemoryError):
        compute_tiles([IMAGE] * 4000, size=4096, max_patches=1)  # 750 GiB
    assert torch.cuda.memory_allocated() <= allocated_bytes
    assert_same_bits(compute_tiles(IMAGE).cpu(), expected)
