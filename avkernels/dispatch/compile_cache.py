"""Compiled Hopper kernels, cached in memory and on disk.

An entry's file name is its key, a digest of every compiler input. It holds object code, then the SHA-256 of the key
and that code. It is published by an atomic rename, so processes share a directory with no lock.
"""

import contextlib
import functools
import hashlib
import importlib
import inspect
import logging
import os
import re
import stat
import threading
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import torch
from tqdm import tqdm

from avkernels.dispatch.worker_pool import WorkerPool
from avkernels.kernels.hopper.conv.config import ConvSpec
from avkernels.kernels.hopper.spec import Kernel, KernelSpec

_COMPILER_MODULE = "avkernels.kernels.hopper.compiler"
_WORKER_MODULES = (__name__, _COMPILER_MODULE)
_CHECKSUM_BYTES = 32
_KERNELS_DIRECTORY = Path(__file__).parents[1] / "kernels"
_KERNEL_IMPORT = re.compile(r"avkernels\.kernels([\w.]*)(?: import (\([^)]*|.*))?")

_logger = logging.getLogger("avkernels")
_compiler_lock = threading.RLock()  # the DSL traces through process-wide state
_started_pool: ContextVar[WorkerPool | None] = ContextVar("started_pool", default=None)
_loaded_kernels: dict[KernelSpec, Kernel] = {}
_unsaved_object_code: dict[Path, bytes] = {}  # by entry path, where the cache directory is not writable


class Discovery(NamedTuple):
    """More specs to compile in the same batch, and other start-up work for this thread while the workers compile."""

    specs: Sequence[KernelSpec] = ()
    local_task: Callable[[], None] | None = None


# The next cache miss calls this function, after resetting the variable to None.
kernel_discovery: ContextVar[Callable[[], Discovery] | None] = ContextVar("kernel_discovery", default=None)


class _ProgressBar(tqdm):
    monitor_interval = 0  # no background thread


_ProgressBar.set_lock(threading.RLock())  # tqdm's default lock would fix the program's multiprocessing start method


def get_cache_directory() -> Path:
    return Path(os.environ.get("AVKERNELS_CACHE_DIR") or Path(torch.hub.get_dir(), "avkernels")).expanduser()


def get_entry_path(spec: KernelSpec) -> Path:
    inputs = f"{spec!r} {_import_compiler().describe_compiler()} {_hash_sources(inspect.getfile(type(spec)))}"
    return get_cache_directory() / f"{type(spec).__name__}-{hashlib.sha256(inputs.encode()).hexdigest()[:40]}.o"


def load_kernel(spec: KernelSpec) -> Kernel:
    """Return the kernel as a callable, compiling it on a cache miss. It stays loaded, since CUDA graphs may use it."""
    if spec not in _loaded_kernels:
        object_code = get_object_code(spec)
        with _compiler_lock:
            _loaded_kernels.setdefault(spec, _import_compiler().load_object_code(object_code))
    return _loaded_kernels[spec]


def load_kernels(specs: Sequence[KernelSpec]) -> list[Kernel]:
    """Like `load_kernel` for each spec, but the missing kernels compile in parallel."""
    compile_kernels(spec for spec in specs if spec not in _loaded_kernels)
    return [load_kernel(spec) for spec in specs]


def get_object_code(spec: KernelSpec) -> bytes:
    """Return the kernel's object code, compiling it on a cache miss. Needs no GPU."""
    while (object_code := _find_object_code(spec)) is None:
        compile_kernels([spec])
    return object_code


def compile_kernels(specs: Iterable[KernelSpec]) -> None:
    """Compile the specs that are not in the cache, in parallel. Needs no GPU."""
    if missing_specs := _list_missing_specs(specs):
        pool = _started_pool.get() or WorkerPool(_WORKER_MODULES)
        _started_pool.set(None)
        with pool:
            _compile_missing_kernels(missing_specs, pool)


@contextlib.contextmanager
def start_workers_if_cache_is_empty() -> Iterator[None]:
    """Let the workers' imports overlap whatever precedes the first cache miss, such as starting cuBLAS and the DSL."""
    with WorkerPool(_WORKER_MODULES) as pool:
        if not any(get_cache_directory().glob("*.o")):
            pool.start_server()
        token = _started_pool.set(pool)
        try:
            yield
        finally:
            _started_pool.reset(token)


def read_entry(path: Path) -> bytes | None:
    """Return an entry's content, or None if it is absent, damaged, written for another key or writable by others."""
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
            status = os.fstat(file.fileno())
            is_private = status.st_uid in (0, os.geteuid()) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
            if not is_private or not stat.S_ISREG(status.st_mode):
                _warn_once(f"ignoring cache entries in {path.parent} that a user other than you or root can write")
                return None
            entry = file.read()
    except OSError:
        return None
    content, checksum = entry[:-_CHECKSUM_BYTES], entry[-_CHECKSUM_BYTES:]
    return content if checksum == _compute_checksum(path, content) else None


def write_entry(path: Path, content: bytes) -> None:
    temporary_path = path.with_suffix(f".{uuid.uuid4().hex}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(temporary_path, "xb", opener=functools.partial(os.open, mode=0o644)) as file:
            file.write(content + _compute_checksum(path, content))
        temporary_path.replace(path)
    except OSError as error:
        _warn_once(f"cannot write to {path.parent} ({error.strerror}); set AVKERNELS_CACHE_DIR to a writable directory")
        with contextlib.suppress(OSError):
            temporary_path.unlink()


def _compile_missing_kernels(specs: list[KernelSpec], pool: WorkerPool) -> None:
    discovery = Discovery()
    if discover_kernels := kernel_discovery.get():
        kernel_discovery.set(None)
        pool.start_server()  # its imports overlap the discovery
        discovery = discover_kernels()
    with _compiler_lock:
        # Another thread may have compiled some of them in the meantime.
        if specs := _list_missing_specs([*specs, *discovery.specs]):
            _compile_batch(sorted(specs, key=_estimate_compile_cost, reverse=True), pool, discovery.local_task)


def _compile_batch(specs: list[KernelSpec], pool: WorkerPool, local_task: Callable[[], None] | None) -> None:
    """Compile in the workers. Meanwhile this process runs `local_task`, or else compiles specs[0]."""
    _logger.warning(
        "avkernels: compiling %d kernel(s); later runs load them from %s", len(specs), get_cache_directory()
    )
    pending_specs = {get_entry_path(spec).name: spec for spec in specs}
    with _ProgressBar(total=len(specs), desc="avkernels: compiling", unit="kernel", leave=False) as progress_bar:

        def store_result(key: str, object_code: bytes) -> None:
            # A worker has another key if a DSL environment variable has changed since this process imported the DSL.
            if pending_specs.pop(key, None) is not None:
                path = get_cache_directory() / key
                write_entry(path, object_code)
                if read_entry(path) is None:
                    _unsaved_object_code[path] = object_code
                progress_bar.update()

        tasks = [functools.partial(_compile_entry, spec) for spec in specs]
        if worker_tasks := tasks if local_task else tasks[1:]:
            pool.submit_tasks(worker_tasks)
        if local_task:
            local_task()
        else:
            store_result(*tasks[0]())
        for result in pool.iterate_results() if pending_specs else ():
            store_result(*result)
        # What failed in a worker is compiled again here, so that a compile error raises with its own traceback.
        for spec in list(pending_specs.values()):
            store_result(*_compile_entry(spec))


def _compile_entry(spec: KernelSpec) -> tuple[str, bytes]:
    return get_entry_path(spec).name, _import_compiler().compile_object_code(spec)


def _find_object_code(spec: KernelSpec) -> bytes | None:
    path = get_entry_path(spec)
    return _unsaved_object_code.get(path) or read_entry(path)


def _list_missing_specs(specs: Iterable[KernelSpec]) -> list[KernelSpec]:
    return [spec for spec in dict.fromkeys(specs) if _find_object_code(spec) is None]


def _estimate_compile_cost(spec: KernelSpec) -> int:
    """Order kernels by compile time: by the source size of their package, and then by what a conv has fused."""
    source_bytes = sum(path.stat().st_size for path in Path(inspect.getfile(type(spec))).parent.glob("*.py"))
    if not isinstance(spec, ConvSpec):
        return source_bytes
    epilogue_size = spec.tile.mma_m_count * spec.tile.tile_n * (3 if spec.tile.is_winograd else 1)
    return source_bytes + epilogue_size * (2 + spec.residual + (spec.rms is not None))


def _compute_checksum(path: Path, content: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + b"\0" + content).digest()


def hash_files(paths: Iterable[Path]) -> str:
    return hashlib.sha256(b"\0".join(path.read_bytes() for path in paths)).hexdigest()


@functools.cache
def _hash_sources(spec_file: str) -> str:
    """Return a digest of the spec's file, of its package if that is a Hopper kernel's, and of all that those import."""
    spec_path = Path(spec_file)
    pending = [*spec_path.parent.glob("*.py")] if spec_path.is_relative_to(_KERNELS_DIRECTORY) else [spec_path]
    pending, paths = [*pending, _KERNELS_DIRECTORY / "hopper/compiler.py"], set[Path]()
    while pending:
        if (path := pending.pop()) not in paths and path.is_file():
            paths.add(path)
            pending += _list_imported_files(path)
    return hash_files(sorted(paths))


def _list_imported_files(path: Path) -> list[Path]:
    """Return each file under kernels/ that an import or an entry point in the file may name. Some do not exist."""
    files = []
    for module, names in _KERNEL_IMPORT.findall(path.read_text()):
        base = _KERNELS_DIRECTORY.joinpath(*module.split("."))
        files += [base.with_suffix(".py"), *(base / f"{name}.py" for name in re.findall(r"\w+", names))]
    return files


def _import_compiler() -> ModuleType:
    return importlib.import_module(_COMPILER_MODULE)


@functools.cache
def _warn_once(message: str) -> None:
    _logger.warning("avkernels: %s", message)
