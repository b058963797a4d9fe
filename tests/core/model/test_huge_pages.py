import re
from pathlib import Path

import pytest

from pyllama import Model


def bytes_that_ask_for_huge_pages():
    mappings = re.findall(
        r"^Size: +(\d+) kB.*?^VmFlags:([^\n]*)", Path("/proc/self/smaps").read_text(), re.M | re.S
    )
    return sum(int(size) << 10 for size, flags in mappings if "hg" in flags.split())


@pytest.mark.skipif(
    not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="this kernel has none"
)
def test_the_weights_ask_for_huge_pages(f16_path):
    with Model(f16_path) as model:
        loaded, size = bytes_that_ask_for_huge_pages(), model.size
    assert loaded - bytes_that_ask_for_huge_pages() > 0.95 * size
