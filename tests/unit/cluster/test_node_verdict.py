"""The one line that a node condition and the plugin give for each status."""

import pytest

from gpuwatchd.cluster.node_verdict import node_verdict
from gpuwatchd.config.settings import PolicySettings
from tests.support.statuses import A, B, found, gpu, status

PINNED = found("hsa_exception", A, "warning", source="probe", pinned=True)
BROKEN = found("library_missing", None, "warning", "stack", "stack")
UNVERIFIED = (gpu(A), gpu(B, missing_evidence="not probed yet"))


@pytest.mark.parametrize(
    ("verdict", "drain_on", "line"),
    [
        (status("healthy"), "failed", ("ok", "Healthy", "every GPU is healthy")),
        (
            status("healthy", found("selftest", A, source="selftest")),
            "failed",
            ("ok", "Healthy", "every GPU is healthy"),
        ),
        (
            status("failed", found("gpu_lost", B), PINNED),
            "failed",
            ("problem", "gpu_lost", f"gpu_lost on {B}"),
        ),
        (status("degraded", PINNED), "failed", ("ok", "hsa_exception", f"degraded by hsa_exception on {A}")),
        (status("degraded", PINNED), "hardware", ("problem", "hsa_exception", f"hsa_exception on {A}")),
        (
            status("unknown", gpus=UNVERIFIED),
            "failed",
            ("unknown", "NotVerified", "1 of 2 GPUs are not verified"),
        ),
        (
            status("degraded", BROKEN, gpus=UNVERIFIED),
            "hardware",
            (
                "unknown",
                "library_missing",
                "1 of 2 GPUs are not verified; degraded by library_missing on host",
            ),
        ),
        (
            status("healthy", gpus=(gpu("cpu", vendor="cpu"),)),
            "failed",
            ("unknown", "NotVerified", "no GPU is known"),
        ),
    ],
)
def test_only_what_the_policy_drains_is_a_problem_and_only_what_is_verified_is_ok(verdict, drain_on, line):
    assert node_verdict(verdict, PolicySettings(drain_on=drain_on)) == line
