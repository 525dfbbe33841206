"""The compile cache: its key, its trust rules, faults, and parallel compiles."""

import contextvars
import functools
import itertools
import multiprocessing
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from avkernels.dispatch import compile_cache, worker_pool
from tests import result_cache
from tests.fresh_process import run_command, run_python

cache_kernel = pytest.importorskip("tests.cache_kernel")
FillSpec, run_kernel, compiler = cache_kernel.FillSpec, cache_kernel.run_kernel, cache_kernel.compiler


@pytest.fixture(scope="module")
def context():
    """Its processes fork from one that has done the slow imports and has not initialized CUDA."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([cache_kernel.__name__])
    return context


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("AVKERNELS_CACHE_DIR", str(tmp_path))
    return tmp_path


@pytest.fixture
def two_cpus(monkeypatch):
    monkeypatch.setattr(worker_pool, "count_cpus", lambda: 2)


def run_daemon_processes(context, count, target, *args):
    """Return their exit codes."""
    processes = [context.Process(target=target, args=args, daemon=True) for _ in range(count)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(timeout=300)
    return [process.exitcode for process in processes]


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_second_process_compiles_nothing(context, tmp_path, caplog):
    assert run_kernel(tmp_path) == 1
    assert "compiling 1 kernel" in caplog.text
    assert run_daemon_processes(context, 1, cache_kernel.run_kernel_without_compiling, tmp_path) == [0]


def test_eight_processes_share_an_empty_cache(context, tmp_path):
    barrier = context.Barrier(8)
    assert run_daemon_processes(context, 8, cache_kernel.run_kernel_after_barrier, tmp_path, barrier) == [0] * 8
    assert [path.suffix for path in tmp_path.iterdir()] == [".o"]
    assert run_kernel(tmp_path) == 0


def test_threads_compile_a_kernel_once(cache_directory, caplog):
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(compile_cache.get_object_code, [FillSpec(1), FillSpec(2)] * 2))) == 2
    assert caplog.text.count("compiling") == 2


@pytest.mark.parametrize(
    "damage",
    [lambda entry: b"", lambda entry: entry[: len(entry) // 2], lambda entry: entry[:99] + b"damage" + entry[105:]],
    ids=["empty", "truncated", "overwritten"],
)
def test_damaged_entry_is_replaced(damage, tmp_path):
    run_kernel(tmp_path)
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [run_kernel(tmp_path) for _ in range(2)] == [1, 0]


def test_entry_copied_to_another_key_is_not_loaded(cache_directory):
    run_kernel(cache_directory, 1)
    compile_cache.get_entry_path(FillSpec(2)).write_bytes(compile_cache.get_entry_path(FillSpec(1)).read_bytes())
    assert run_kernel(cache_directory, 2) == 1


@pytest.mark.parametrize(
    ("owner", "mode", "is_loaded"),
    [(1000, 0o644, True), (0, 0o444, True), (1001, 0o444, False), (1000, 0o664, False), (0, 0o646, False)],
)
def test_entry_is_loaded_only_if_no_other_user_can_write_it(owner, mode, is_loaded, tmp_path, monkeypatch, caplog):
    path = tmp_path / "entry.o"
    compile_cache.write_entry(path, b"code")
    path.chmod(mode)
    status = path.stat()
    with monkeypatch.context() as patch:
        patch.setattr(os, "geteuid", lambda: 1000)
        patch.setattr(os, "fstat", lambda descriptor: os.stat_result((*status[:4], owner, *status[5:])))
        content = compile_cache.read_entry(path)
    assert content == (b"code" if is_loaded else None)
    assert ("ignoring cache entries" in caplog.text) != is_loaded


def test_symbolic_link_and_fifo_are_not_loaded(tmp_path):
    compile_cache.write_entry(tmp_path / "other/link.o", b"code")
    (tmp_path / "link.o").symlink_to(tmp_path / "other/link.o")
    os.mkfifo(tmp_path / "fifo.o")
    assert [compile_cache.read_entry(tmp_path / name) for name in ("link.o", "fifo.o")] == [None, None]


def test_entry_written_under_a_permissive_umask_is_loaded(tmp_path):
    previous_umask = os.umask(0)
    try:
        compile_cache.write_entry(tmp_path / "entry.o", b"code")
    finally:
        os.umask(previous_umask)
    assert compile_cache.read_entry(tmp_path / "entry.o") == b"code"


def test_killed_writer_blocks_no_process(context, tmp_path):
    assert run_daemon_processes(context, 1, cache_kernel.kill_process_before_rename, tmp_path) == [-signal.SIGKILL]
    assert [run_kernel(tmp_path) for _ in range(2)] == [1, 0]


def test_read_only_cache_serves_its_entries_and_compiles_the_rest(tmp_path):
    run_kernel(tmp_path)
    tmp_path.chmod(0o555)
    try:
        assert [run_kernel(tmp_path, value) for value in (7, 8)] == [0, 1]
    finally:
        tmp_path.chmod(0o755)


def test_key_covers_the_spec_options_compiler_and_sources(monkeypatch):
    paths = {compile_cache.get_entry_path(FillSpec(1)), compile_cache.get_entry_path(FillSpec(2))}
    monkeypatch.setattr(compiler, "_describe_versions", compiler._describe_versions.__wrapped__)
    cuda_version = compiler.cutlass.CUDA_VERSION
    for target, name, value in [
        (compiler, "_OPTIONS", "--opt-level 1"),
        (compiler.cutlass, "__version__", "9.9"),
        (compiler.cutlass, "CUDA_VERSION", type(cuda_version)(f"{cuda_version.major - 1}.9")),
        (compile_cache, "_hash_sources", lambda spec_file: "changed"),
    ]:
        monkeypatch.setattr(target, name, value)
        paths.add(compile_cache.get_entry_path(FillSpec(1)))
    assert len(paths) == 6


@pytest.mark.parametrize(
    ("variables", "changes_key"),
    [
        ({"CUTE_DSL_DEBUG": "1"}, True),
        (
            {
                "CUTE_DSL_ARCH": "sm_80",
                "CUTE_DSL_CACHE_DIR": "unused",
                "CUTE_DSL_ENABLE_TVM_FFI": "1",
                "CUTE_DSL_LINEINFO": "0",
                "CUDA_VISIBLE_DEVICES": "",
            },
            False,
        ),
    ],
    ids=["compiler-input", "unrelated"],
)
def test_key_covers_only_the_variables_that_change_the_code(variables, changes_key):
    program = "from tests.cache_kernel import *; print(compile_cache.get_entry_path(FillSpec(1)).name)"
    key = run_python(program, **variables).strip()
    assert (key != compile_cache.get_entry_path(FillSpec(1)).name) == changes_key


def test_cache_directory_default_and_home_expansion(tmp_path, monkeypatch):
    monkeypatch.delenv("AVKERNELS_CACHE_DIR", raising=False)
    monkeypatch.delenv("TORCH_HOME", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert compile_cache.get_cache_directory() == tmp_path / "torch/hub/avkernels"
    monkeypatch.setenv("AVKERNELS_CACHE_DIR", "~/kernels")
    assert compile_cache.get_cache_directory() == Path.home() / "kernels"


def test_daemon_process_compiles_in_parallel(context, tmp_path):
    assert run_daemon_processes(context, 1, cache_kernel.compile_in_parallel, tmp_path) == [0]
    assert [run_kernel(tmp_path, value) for value in (1, 2, 3)] == [0, 0, 0]


def test_unguarded_script_compiles_in_parallel_without_a_writable_cache(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import multiprocessing, tests.cache_kernel\n"
        "print('started')\n"
        "tests.cache_kernel.compile_in_parallel(__file__ + '/cache')\n"
        "multiprocessing.set_start_method('spawn')"
    )
    result = run_command(script)
    assert result.stdout == "started\n"
    assert "avkernels: compiling:" in result.stderr
    assert result.stderr.count("set AVKERNELS_CACHE_DIR to a writable directory") == 1


def test_discovered_kernels_compile_in_workers_beside_the_local_task(cache_directory, two_cpus, monkeypatch):
    monkeypatch.setattr(compiler, "compile_object_code", lambda spec: pytest.fail("compiled in the caller"))
    entry_counts = []
    discovery = compile_cache.Discovery([FillSpec(2)], lambda: entry_counts.append(len(os.listdir(cache_directory))))
    context = contextvars.copy_context()
    context.run(compile_cache.kernel_discovery.set, lambda: discovery)
    context.run(compile_cache.get_object_code, FillSpec(1))
    assert entry_counts == [0] and len(os.listdir(cache_directory)) == 2


def test_compile_error_in_a_worker_raises_in_the_caller(cache_directory, two_cpus):
    with pytest.raises(ArithmeticError, match="invalid tile"):
        compile_cache.compile_kernels([FillSpec(1), cache_kernel.InvalidSpec(), FillSpec(2)])
    assert len(list(cache_directory.iterdir())) == 2


@pytest.mark.parametrize(
    ("target", "name", "value"),
    [(os, "sched_getaffinity", lambda pid: {0}), (worker_pool.sys, "executable", "/missing/python")],
    ids=["one-cpu", "no-interpreter"],
)
def test_kernels_compile_in_the_caller_without_workers(target, name, value, cache_directory, monkeypatch):
    compiled_specs = []
    monkeypatch.setattr(compiler, "compile_object_code", lambda spec: compiled_specs.append(spec) or b"code")
    monkeypatch.setattr(target, name, value)
    compile_cache.compile_kernels([FillSpec(1), FillSpec(2)])
    assert compiled_specs == [FillSpec(1), FillSpec(2)]


def test_killed_worker_ends_the_results(two_cpus):
    with worker_pool.WorkerPool([]) as pool:
        pool.submit_tasks([functools.partial(signal.raise_signal, signal.SIGKILL)])
        assert list(pool.iterate_results()) == []


def test_keyboard_interrupt_ends_the_workers(tmp_path, two_cpus):
    pid_path = tmp_path / "pid"
    task = f"import os, time; print(os.getpid(), file=open({str(pid_path)!r}, 'w'), flush=True); time.sleep(600)"
    with pytest.raises(KeyboardInterrupt), worker_pool.WorkerPool([]) as pool:
        pool.submit_tasks([functools.partial(exec, task, {})])
        wait_until(lambda: pid_path.exists() and pid_path.read_text())
        raise KeyboardInterrupt
    # A process that has ended has no executable, also while it is a zombie.
    wait_until(lambda: not Path("/proc", pid_path.read_text().strip(), "exe").exists())


def test_compile_test_results_are_cached_until_the_key_or_a_source_changes(tmp_path, monkeypatch):
    monkeypatch.setattr(result_cache, "CACHE_DIRECTORY", tmp_path / "cache")
    source, counter = tmp_path / "source.py", itertools.count()
    results = []
    for key, text in [("a", "x = 1"), ("a", "x = 1"), ("b", "x = 1"), ("a", "x = 2")]:
        source.write_text(text)
        results.append(result_cache.compute_cached_result(key, [source], lambda: next(counter)))
    assert results == [0, 0, 1, 2]
