import subprocess
import sys

import pytest

from tests.support.lab import REPOSITORY


@pytest.mark.parametrize(
    ("cards", "vendor"),
    [([], "cpu"), (["amd"], "amd"), (["nvidia"], "nvidia"), (["ryzen", "nvidia"], "nvidia")],
)
def test_the_build_of_torch_follows_the_cards(lab, cards, vendor):
    add = {
        "amd": lab.add_amd,
        "nvidia": lab.add_nvidia,
        "ryzen": lambda: lab.add_amd(device_id=0x164E, gfx_version=100306),
    }
    for card in cards:
        add[card]()
    script = [sys.executable, REPOSITORY / "scripts/gpu_vendor.py", lab.root.path]
    assert subprocess.check_output(script, env=lab.variables, text=True) == f"{vendor}\n"
