"""Add the installed hosts' source digests to hosts/tested_sources.py. Run it once the tests pass with them."""

import importlib
import sys
from pathlib import Path

from avkernels.integrations.comparison import compare_method
from avkernels.integrations.hosts import tested_sources
from avkernels.integrations.registry import load_patches
from avkernels.integrations.vae import weight_hooks
from avkernels.nn.class_info import get_class_info


def import_class(class_path):
    module_name, _, class_name = class_path.rpartition(".")
    return getattr(importlib.import_module(module_name), class_name)


def list_compared_methods():
    return [
        (patch, name)
        for patch in load_patches().values()
        for name in patch.queries
        if patch.methods[name].build_samples
    ]


def list_argument_digests(patch):
    return {get_class_info(import_class(spec.class_path), spec.query).digest for spec in patch.argument_specs}


def get_release(patch):
    return get_package_release(patch.target.partition(".")[0])


def get_package_release(package):
    return f"{package} {importlib.import_module(package).__version__.partition('+')[0]}"


def main():
    recorded = {}
    for patch, name in list_compared_methods():
        try:
            digests = compare_method(patch, name, import_class(patch.target))
        except (ImportError, ValueError) as error:
            print(f"{patch.target}.{name} is not recorded: {error}", file=sys.stderr)
        else:
            recorded.setdefault(get_release(patch), set()).update(digests, list_argument_digests(patch))
    for class_path in weight_hooks.HOOK_CLASSES:
        digest = weight_hooks.compute_source_digest(import_class(class_path))
        recorded.setdefault(get_package_release(class_path.partition(".")[0]), set()).add(digest)
    recorded = {release: digests for release, digests in recorded.items() if digests}  # PyTorch's source has none
    releases = {release: digests.split() for release, digests in tested_sources.DIGESTS_BY_RELEASE.items()} | recorded
    lines = [f'"""{tested_sources.__doc__}"""', "", "DIGESTS_BY_RELEASE = {"]
    for release, digests in sorted(releases.items()):
        ordered = sorted(digests)
        rows = (" " * 8 + " ".join(ordered[start : start + 6]) for start in range(0, len(ordered), 6))
        lines += [f'    "{release}": """', *rows, '    """,']
    lines += ["}", 'TESTED_DIGESTS = frozenset(" ".join(DIGESTS_BY_RELEASE.values()).split())', ""]
    Path(tested_sources.__file__).write_text("\n".join(lines))


if __name__ == "__main__":
    main()
