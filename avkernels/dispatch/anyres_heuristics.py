"""Select the strip of a Hopper AnyRes split: list the candidates, and rank them by estimated cycles."""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from avkernels.dispatch.backend import Gpu
from avkernels.dispatch.overrides import Overridable
from avkernels.kernels.hopper.anyres.config import Method, Strip, count_row_vectors, make_strip
from avkernels.kernels.hopper.spec import SHARED_MEMORY_BYTES, VECTOR_BYTES
from avkernels.kernels.integers import ceil_div
from avkernels.kernels.problems.anyres import SplitProblem

_STRIP_BYTES = (2048, 4096, 8192, 16384, 32768, 49152)
_THREADS = (128, 256, 384, 512)
_STREAMING_BYTES = 2**29
_REGISTERS = {"aligned": 56, "gathered": 64}
# For memory that is faster than an H100's. Bytes are those read plus those written.
_MIN_PREFETCH_BYTES, _PREFETCH_DISTANCE = 2**27, 2**21
_IDEAL_CTA_BYTES = 112 * 1024
_IDEAL_THREAD_BYTES = {"aligned": 290, "gathered": 430}

# The remaining constants are fitted to timings of every candidate on random shapes (perf/fit_cost_models.py).
_PROLOGUE_INSTRUCTIONS = 411
_INSTRUCTIONS_PER_VALUE = {"aligned": 3.69, "gathered": 7.63}
_INSTRUCTIONS_PER_BOX, _INSTRUCTIONS_PER_BOX_STEP = 41, 12.3
_CYCLES_PER_INSTRUCTION, _CYCLES_PER_ISSUE = 6.42, 0.443  # in one thread, and over all warps
_LOAD_LATENCY_CYCLES, _CYCLES_PER_LOADED_BYTE = 781, 0.289
_CYCLES_PER_MOVED_BYTE = 1 / 17
_CYCLES_PER_GATHERED_RUN = 17.4  # a run ends in partial sectors
_CYCLES_PER_BANK_CONFLICT = 1.63
_CONTENTION_FACTOR, _CONTENTION_BYTES = 0.774, 4e5  # memory slows down with more bytes in flight
_TAIL_FRACTION = 0.06  # of a CTA's duration, which nothing overlaps


class Candidate(NamedTuple):
    method: Method
    strip: Strip


def get_strip(problem: SplitProblem, thumbnail_rows: int) -> Strip:
    return make_strip(problem.tile_size, problem.gh * problem.gw, problem.dtype.itemsize, thumbnail_rows)


def _get_vector_length(problem: SplitProblem) -> int:
    return VECTOR_BYTES // problem.dtype.itemsize


@Overridable
def select_config(problem: SplitProblem, gpu: Gpu) -> Candidate:
    candidates = list(list_candidates(problem, gpu))
    if not gpu.has_h100_memory and problem.moved_bytes >= _MIN_PREFETCH_BYTES:
        method, strip = min(candidates, key=functools.partial(_get_distance_from_ideal, problem))
        return Candidate(method, strip._replace(prefetch_distance=_PREFETCH_DISTANCE))
    if candidates[0].method == "aligned" and problem.moved_bytes >= _STREAMING_BYTES:
        # Few CTAs sustain half a percent more, which is too little for the cost model to resolve.
        candidates = [each for each in candidates if each.strip.threads >= _THREADS[-1]]
    return min(candidates, key=lambda each: estimate_cycles(problem, each, gpu.multiprocessors))


def _get_distance_from_ideal(problem: SplitProblem, candidate: Candidate) -> tuple[float, float]:
    """Return the log ratios of a CTA's bytes, and then of its threads, to those that sustain an H200's bandwidth."""
    cta_bytes = problem.moved_bytes * candidate.strip.thumbnail_rows / (problem.batch * problem.tile_size)
    ideal_threads = min(cta_bytes / _IDEAL_THREAD_BYTES[candidate.method], _THREADS[-1])
    return abs(math.log(cta_bytes / _IDEAL_CTA_BYTES)), abs(math.log(candidate.strip.threads / ideal_threads))


def list_candidates(problem: SplitProblem, gpu: Gpu) -> Iterator[Candidate]:
    """Requires that a strip of one thumbnail row fits in shared memory."""
    is_aligned = problem.is_aligned and problem.tile_size % _get_vector_length(problem) == 0
    method: Method = "aligned" if is_aligned else "gathered"
    row_counts = dict.fromkeys(_count_strip_rows(problem, size, gpu.multiprocessors) for size in _STRIP_BYTES)
    for strip, threads in itertools.product([get_strip(problem, count) for count in row_counts], _THREADS):
        if strip.shared_bytes <= SHARED_MEMORY_BYTES:
            is_only_resident_cta = 2 * strip.shared_bytes > SHARED_MEMORY_BYTES
            yield Candidate(method, strip._replace(threads=2 * threads if is_only_resident_cta else threads))


def _count_strip_rows(problem: SplitProblem, strip_bytes: int, multiprocessors: int) -> int:
    """Return the thumbnail rows of a strip of about `strip_bytes` that divides an image into equal parts."""
    max_rows = min(strip_bytes // problem.row_bytes, problem.batch * problem.tile_size // (2 * multiprocessors))
    return ceil_div(problem.tile_size, ceil_div(problem.tile_size, max(1, max_rows)))


def estimate_cycles(problem: SplitProblem, candidate: Candidate, multiprocessors: int) -> float:
    """For the busiest multiprocessor, which is bound by memory, CTA latency, instruction issue or bank conflicts."""
    (method, strip), tile_size, rows = candidate, problem.tile_size, candidate.strip.thumbnail_rows
    ctas = problem.batch * ceil_div(tile_size, rows)
    ctas_per_multiprocessor, cta_bytes = ceil_div(ctas, multiprocessors), problem.moved_bytes / ctas
    occupancy_limits = (
        (SHARED_MEMORY_BYTES + 1024) // (strip.shared_bytes + 1024),
        2**16 // (_REGISTERS[method] * strip.threads),
    )
    resident_ctas = min(ctas_per_multiprocessor, *occupancy_limits)
    thread_instructions, warp_instructions = _count_instructions(problem, candidate)
    cta_cycles = (
        _LOAD_LATENCY_CYCLES
        + _CYCLES_PER_LOADED_BYTE * rows * problem.row_bytes
        + _CYCLES_PER_INSTRUCTION * thread_instructions
    )
    memory_cycles = (
        _CYCLES_PER_MOVED_BYTE
        * cta_bytes
        * (1 + _CONTENTION_FACTOR * min(resident_ctas * cta_bytes / _CONTENTION_BYTES, 1))
    )
    conflicts = 0
    if method == "gathered":
        memory_cycles += (
            _CYCLES_PER_GATHERED_RUN * 3 * problem.gw * (rows * problem.gh / tile_size + (rows < tile_size))
        )
        conflicts = _count_bank_conflicts(tile_size, problem.gw, _get_vector_length(problem))
    bounds = (
        memory_cycles,
        cta_cycles / resident_ctas,
        _CYCLES_PER_ISSUE * warp_instructions,
        _CYCLES_PER_BANK_CONFLICT * conflicts * rows * problem.row_bytes / 32,
    )
    soft_maximum = sum(bound**5 for bound in bounds) ** 0.2
    return ctas_per_multiprocessor * soft_maximum + _TAIL_FRACTION * cta_cycles


def _count_instructions(problem: SplitProblem, candidate: Candidate) -> tuple[float, float]:
    """Return the instruction counts of a CTA's busiest thread and of all its warps."""
    (method, strip), tile_size, vector_length = candidate, problem.tile_size, _get_vector_length(problem)
    rows, box_pixels = strip.thumbnail_rows, problem.gh * problem.gw
    per_vector = _INSTRUCTIONS_PER_VALUE[method] * vector_length
    per_box = _INSTRUCTIONS_PER_BOX + _INSTRUCTIONS_PER_BOX_STEP * problem.gh * ceil_div(problem.gw, 4)
    loops = (  # (item count, instructions per item)
        (strip.threads, _PROLOGUE_INSTRUCTIONS),
        (rows * box_pixels * count_row_vectors(method, tile_size, vector_length), 3 * per_vector),
        (rows * tile_size * (box_pixels > 1), per_box),
    )
    thread, warps = (sum(ceil_div(items, width) * each for items, each in loops) for width in (strip.threads, 32))
    return thread, warps


@functools.lru_cache(64)
def _count_bank_conflicts(tile_size: int, gw: int, vector_length: int) -> int:
    """Return the maximum words per bank when a warp reads the first pixels of adjacent vectors of a plane."""
    first_pixels = range(0, min(32 * vector_length, tile_size**2), vector_length)
    words = {3 * (pixel // tile_size * gw * tile_size + pixel % tile_size) // 4 for pixel in first_pixels}
    return max(Counter(word % 32 for word in words).values())
