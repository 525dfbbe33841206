import re
from pathlib import Path

from avkernels.integrations.hosts.tested_sources import DIGESTS_BY_RELEASE
from avkernels.integrations.registry import load_patches

PAGE = (Path(__file__).parents[2] / "docs" / "accelerate.md").read_text()
SECTION = PAGE.partition("## Supported models")[2].partition("\n## ")[0]


def test_the_table_lists_exactly_the_registered_classes():
    rows = re.findall(r"^\|[^|]+\| (\w+) \| (`.*) \|$", SECTION, re.M)
    documented = [(library, name) for library, names in rows for name in re.findall(r"`(\w+)`", names)]
    targets = [target.split(".") for target, patch in load_patches().items() if patch.is_reported]
    assert sorted(documented) == sorted((parts[0], parts[-1]) for parts in targets)


def test_the_page_names_each_tested_release():
    for library, version in map(str.split, DIGESTS_BY_RELEASE):
        assert re.search(rf"{library} ([\d.]+ and )*{version.rpartition('.')[0]}\b", SECTION)
