"""What a worker sends, through the real channel and decoder."""

import copy
import json
import os

import msgspec
from hypothesis import example, given
from hypothesis import strategies as st

from gpuwatchd.probing import messages
from gpuwatchd.worker.protocol import Channel, message_in
from tests.support.stack import amd, judge, machine, nvidia
from tests.support.strategies import damaged, is_inert, mutate, mutations, seeded, texts

TAG = "gpuwatchd-worker-5eed"
RESULT = {
    "kind": "result",
    "case": "gemm/exact",
    "outcome": "wrong_result",
    "seconds": 0.25,
    "peak_memory_bytes": 4096,
    "shape": {"m": 256},
    "mismatch": {"tensor": "product", "index": [1, 2], "expected": "3", "actual": "4"},
}
TABLE = {"path": "/usr/share/libdrm/amdgpu.ids", "state": "readable", "names": {"740F:02": "MI210"}}
SPACE = {"device": 1, "total_bytes": 64 << 20, "free_bytes": 1 << 20}
INSPECTION = {
    "variables": {
        "HSA_OVERRIDE_GFX_VERSION": "11.0.0",
        "HIP_VISIBLE_DEVICES": "0",
        "CUDA_VISIBLE_DEVICES": "0",
    },
    "account": {"uid": 1000, "name": "ada", "gids": [1000]},
    "nodes": [
        {"path": path, "mode": 0o660, "uid": 0, "gid": 109, "group": "render", "accessible": False}
        for path in ("/dev/kfd", "/dev/dri/renderD128", "/dev/nvidiactl")
    ],
    "build": {
        "architectures": ["gfx90a", "sm_70", "compute_70"],
        "rocm_release": "6.2.0",
        "rocm_libraries": [{"path": "/opt/rocm/lib/libamdhip64.so.5.7", "release": "5.7.1"}],
        "libcuda": "/usr/lib/libcuda.so.550.54",
    },
    "runtime": {"devices": 0, "complaints": ["no device"]},
    "libdrm": {
        "library": "libdrm_amdgpu.so",
        "built_in": [TABLE["path"]],
        "tables": [TABLE],
        "spares": [TABLE],
    },
    "shared_memory": SPACE,
    "caches": [
        {"name": "Triton", "holds": "kernels", "path": "/c/t", "variable": "T", "configured": True}
        | {"existing": "/c", "error": "Permission denied", "space": SPACE}
    ],
    "failures": {"build": "no answer"},
}


def received(stray, kind, **fields):
    with open(os.memfd_create("pipe"), "r+b", buffering=0) as pipe:
        pipe.write(stray)
        Channel(pipe.fileno(), TAG).send(kind, **fields)
        pipe.write(stray)
        pipe.seek(0)
        bodies = (message_in(line, TAG) for line in pipe.read().split(b"\n"))
        return [messages.decode(body) for body in bodies if body]


@seeded(80)
@given(
    st.binary(max_size=20) | st.just(b'\nanother-tag {"kind": "done"}\n'),
    texts | st.sampled_from(["\U0001f600", "\\ud800", f'\n{TAG} {{"kind": "done"}}\n']),
    st.floats(0, 1e300),
    st.integers(0, 2**63 - 1),
)
def test_a_result_arrives_once_and_whole_amid_stray_output(stray, text, seconds, size):
    fields = {
        "case": "a/b",
        "outcome": "error",
        "message": text,
        "seconds": seconds,
        "peak_memory_bytes": size,
    }
    assert received(stray, "result", **fields) == [messages.Finished(**fields)]


@seeded(60)
@given(st.binary(max_size=8))
@example(b"/home/m\xfcller")
def test_a_path_that_is_not_utf8_costs_only_its_odd_bytes(path):
    name = path.decode(errors="surrogateescape")
    expected = messages.Inspected(facts={"path": name.encode(errors="replace").decode()})
    assert received(b"", "inspected", facts={"path": name}) == [expected]


@seeded(150)
@given(mutations())
@example([(4, "set", 10**400)])
def test_a_garbled_result_is_dropped_or_can_be_stored(changes):
    sent = mutate(copy.deepcopy(RESULT), changes)
    message = messages.decode(json.dumps(sent).encode())
    if isinstance(message, messages.Finished):
        assert (message.case, message.outcome) == (sent["case"], sent["outcome"])
        assert all(0 <= size < 2**63 for size in (message.peak_memory_bytes or 0, *message.shape.values()))
        assert messages.decode(msgspec.json.encode(message)) == message


@seeded()
@given(damaged(json.dumps(RESULT).encode(), [b'"', b"\\", b"\\ud800", b"NaN", b"1e999", b"[" * 5000]))
@example(b'{"kind": "inspected", "facts": {"a": ' + b"[" * 100_000)
def test_damage_never_makes_a_pass(body):
    assert getattr(messages.decode(body), "outcome", "wrong_result") == "wrong_result"


@seeded(200)
@given(mutations(), st.sampled_from(["amd", "nvidia"]))
def test_any_inspection_is_judged_without_a_drain_or_a_control_code(changes, vendor):
    facts = mutate(json.loads(json.dumps(INSPECTION)), changes)
    known = {part: value for part, value in facts.items() if part in INSPECTION}
    for found in judge(machine(amd(), nvidia()), vendor, **known):
        assert found.severity != "critical"
        assert all(is_inert(text) for text in (found.summary, found.advice, *found.evidence))
