"""Compiler output for the compile tests, cached by source hash in pytest's cache directory."""

import hashlib
import json
import zlib

from avkernels.dispatch.compile_cache import hash_files, read_entry, write_entry
from tests.fresh_process import ROOT

CACHE_DIRECTORY = ROOT / ".pytest_cache/d/compiled"  # `pytest --cache-clear` empties it


def compute_cached_result(key, source_paths, compute):
    """Return `compute()`, a JSON value, calling it only if `key` or a file in `source_paths` is new."""
    path = CACHE_DIRECTORY / hashlib.sha256(f"{key} {hash_files(sorted(source_paths))}".encode()).hexdigest()
    content = read_entry(path)
    if content is None:
        content = zlib.compress(json.dumps(compute()).encode())
        write_entry(path, content)
    return json.loads(zlib.decompress(content))
