"""A pool of compile workers that is safe to start from any program.

`multiprocessing` is not: it imports `__main__` again or forks a process that holds CUDA state and threads, and it
refuses to run in a daemon process. So this file runs as a script in a new interpreter, the server, which imports the
slow modules once and forks the workers. Tasks and results are pickles on the server's stdin and stdout.
"""

import contextlib
import gc
import importlib
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from typing import Any, Self

_MAX_CPU_COUNT = 16  # bounds the memory use where a container's CPU quota is far below its CPU affinity
_SERVER_ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",
    "CUTE_DSL_ARCH": "sm_90a",  # otherwise each worker initializes the driver to detect it
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
}


def count_cpus() -> int:
    return min(len(os.sched_getaffinity(0)), _MAX_CPU_COUNT)


class WorkerPool:
    """A context manager for one batch of tasks. A failed task gives no result, and the caller then runs it itself."""

    def __init__(self, preloaded_modules: Sequence[str]) -> None:
        self._command = [sys.executable, "-P", __file__, *preloaded_modules]
        self._server: Any = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._server is not None:
            # Popen's own exit closes the pipes and waits for the server.
            with contextlib.suppress(BrokenPipeError), self._server, contextlib.suppress(ProcessLookupError):
                os.killpg(self._server.pid, signal.SIGKILL)
            self._server = None

    def start_server(self) -> None:
        """Begin the imports in the background. With one CPU, or if no process can be started, do nothing."""
        if self._server is None and count_cpus() > 1:
            environment = os.environ | _SERVER_ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
            pipe = subprocess.PIPE
            with contextlib.suppress(OSError):
                # In its own session, Ctrl-C reaches only the caller, which then ends the whole process group.
                self._server = subprocess.Popen(
                    self._command, stdin=pipe, stdout=pipe, env=environment, start_new_session=True
                )

    def submit_tasks(self, tasks: Sequence[Callable[[], Any]]) -> None:
        """Start one or more tasks, in the given order."""
        self.start_server()
        if self._server is not None:
            with contextlib.suppress(BrokenPipeError, pickle.PicklingError, AttributeError), self._server.stdin as pipe:
                pipe.write(pickle.dumps([pickle.dumps(task) for task in tasks]))

    def iterate_results(self) -> Iterator[Any]:
        """Yield the results of the successful tasks, in order of completion."""
        with contextlib.suppress(EOFError, pickle.UnpicklingError):
            while self._server is not None:
                yield pickle.load(self._server.stdout)


def _run_task(pickled_task: bytes) -> bytes:
    gc.collect()  # between tasks only: collections during a compile add 15% to its time
    return pickle.dumps(pickle.loads(pickled_task)())


def _run_server(preloaded_modules: Sequence[str]) -> None:
    result_pipe = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # printed text must not mix with the results
    gc.disable()
    for name in preloaded_modules:
        importlib.import_module(name)
    gc.freeze()
    tasks = pickle.load(sys.stdin.buffer)
    # Workers close the result pipe, so that the caller reads end-of-file if the server is killed.
    context = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(min(len(tasks), count_cpus()), context, result_pipe.close) as executor:
        futures = [executor.submit(_run_task, task) for task in tasks]
        for future in as_completed(futures):
            if future.exception() is None:
                try:
                    result_pipe.write(future.result())
                    result_pipe.flush()
                except BrokenPipeError:  # the caller was killed
                    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    with contextlib.suppress(EOFError):  # the caller sent no tasks
        _run_server(sys.argv[1:])
    os._exit(0)  # finalizing the interpreter would keep the caller waiting
