"""An environment runs other people's code, so its answers may be anything."""

import pytest

from gpuwatchd.model.stack import Inspection
from tests.support.stack import amd, judge, machine, nvidia, verdicts


@pytest.mark.parametrize("part", Inspection.__struct_fields__)
def test_a_garbled_part_is_a_notice_and_spares_the_others(part):
    parts = {"variables": {"HIP_VISIBLE_DEVICES": "0"}, "build": {"architectures": ["gfx942"]}, part: 3.5}
    found = verdicts(judge(machine(amd()), "amd", **parts))
    assert ("unclassified", "notice") in found
    assert (("unsupported_arch", "warning") in found) == (part != "build")
    assert (("visibility_mask", "notice") in found) == (part != "variables")


@pytest.mark.parametrize("text", ["", "gfx", "sm_", "9" * 5000, "٣.٤", "\x1b[2J\0"])
@pytest.mark.parametrize("vendor", ["amd", "nvidia"])
def test_nonsense_of_the_right_type_gives_no_warning(vendor, text):
    findings = judge(
        machine(amd(), nvidia(driver=text)),
        vendor,
        runtime_version=text,
        variables={"HSA_OVERRIDE_GFX_VERSION": text},
        build={
            "architectures": [text],
            "libcuda": f"libcuda.so.{text}",
            "rocm_release": text,
            "rocm_libraries": [{"path": f"/libamdhip64.so.{text}", "release": text}],
        },
        libdrm={"tables": [{"path": text, "state": "missing"}]},
    )
    assert {each.severity for each in findings} == {"notice"}
    assert all(line.isprintable() for each in findings for line in (each.advice, *each.evidence))
