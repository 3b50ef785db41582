"""Logs as people have them."""

import json
import tracemalloc
from unittest import mock

import pytest

from gpuwatchd.diagnosis.logs.decoding import BLOCK_BYTES, LINE_BYTES
from gpuwatchd.diagnosis.logs.matcher import Matcher

ERROR = "Assertion `t >= 0 && t < n_classes` failed."
LOG = f"starting\nstep 1\n{ERROR}\ndone\n"
FILLER = "step 1 loss 2.5 lr 0.001\n"


def docker_json(text):
    records = ({"log": line, "stream": "stderr"} for line in text.splitlines(keepends=True))
    lines = (json.dumps(record, separators=(",", ":")) for record in records)
    return "\n".join(lines).replace("&", r"\u0026").replace("<", r"\u003c").replace(">", r"\u003e").encode()


FORMS = {
    "crlf": LOG.replace("\n", "\r\n").encode(),
    "utf-8 with a mark": LOG.encode("utf-8-sig"),
    "utf-16": LOG.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 big-endian": ("\ufeff" + LOG).encode("utf-16-be"),
    "utf-16 without a mark": LOG.encode("utf-16-le"),
    "invalid bytes": LOG.encode().replace(b"step", b"\xff\xfe\x80"),
    "colours": LOG.replace("n_classes", "\x1b[1;31mn_\x1b[0mclasses").encode(),
    "progress bars": LOG.replace("step 1\n", "step 1\n 1%|█\r 2%|██\r").encode(),
    "colours as less shows them": LOG.replace("n_classes", "^[[1mn_^[[0mclasses").encode(),
    "a link": LOG.replace("n_classes", "\x1b]8;;file:///a\an_classes\x1b]8;;\a\x1b(B").encode(),
    "markdown": LOG.replace("_", r"\_").encode(),
    "tabs": LOG.replace(" ", "\t").encode(),
    "docker": docker_json(LOG),
    "docker with colours": docker_json(LOG.replace("n_classes", "\x1b[1mn_\x1b[0mclasses")),
    "html": LOG.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;").encode(),
    "non-breaking spaces": LOG.replace(" ", "\u00a0").encode(),
    "no final newline": LOG.removesuffix("\ndone\n").encode(),
}


@pytest.mark.parametrize("form", FORMS)
def test_the_line_and_its_number_survive(explain, form):
    root = explain(FORMS[form]).root
    assert (root.cause, root.evidence, root.places, root.count) == (
        "label_out_of_range",
        (ERROR,),
        ("job.log:3",),
        1,
    )


def test_chunks_may_split_anything(classifier, explain):
    data = FORMS["utf-16"]
    assert classifier.explain([("job.log", (data[at : at + 1] for at in range(len(data))))]) == explain(LOG)


def test_curly_quotes(explain):
    assert explain(
        "adding: No module named \u2018x\u2019; \u201cadd\u201d not implemented for \u2018Half\u2019"
    ).root


@pytest.mark.parametrize(
    "split", ["be on the\nsame device", "be on the sa\nme device", "be on the |\n| same device"]
)
def test_wrapped_lines_are_rejoined(explain, split):
    root = explain(f"ok\nRuntimeError: Expected all tensors to {split}, got cuda:0 and cpu").root
    assert (root.cause, root.places, root.count) == ("device_mismatch", ("job.log:2",), 1)


def test_separate_records_are_not_joined(explain):
    assert explain("[ 1.50] the disk on port 3 has fallen off\n[ 1.51] the bus was scanned").root is None


def test_evidence_is_inert_and_short(explain):
    (evidence,) = explain("x" * 3000 + f"\x1b]0;title\x07\u202e {ERROR} " + "y" * 900).root.evidence
    assert ERROR in evidence
    assert evidence.isprintable()
    assert len(evidence) < 600


@pytest.mark.parametrize("edge", [LINE_BYTES, 3 * LINE_BYTES, BLOCK_BYTES])
def test_a_message_is_found_once_wherever_a_long_line_is_cut(explain, edge):
    for start in range(edge - 400, edge + 100, 13):
        root = explain("ab " * (start // 3) + ERROR + " cd" * 3000).root
        assert (root.cause, root.count, root.places) == ("label_out_of_range", 1, ("job.log:1",)), start


def test_context_reaches_across_blocks(explain):
    start = "x" * 99 + "\n"
    log = start * (BLOCK_BYTES // 100 - 1) + "in set_rng_state_all\n" + start * 3 + "IndexError: tuple\n"
    assert explain(log).root.cause == "device_count_mismatch"


def test_a_storm_is_counted_exactly_and_hides_nothing(explain):
    def xid(number, slot, code):
        return f"[{number:08}] NVRM: Xid (PCI:0000:{slot}:00): {code}, pid={number:08}, name=a\n"

    lines = [xid(number, "3b", 31) for number in range(30_000)]
    lines[20_000] = xid(20_000, "3b", 79)
    lines[25_000] = xid(25_000, "5e", 31)
    findings = explain("".join(lines)).findings
    assert [(found.rule, found.gpu, found.count, found.places) for found in findings] == [
        ("xid-79", "0000:3b:00.0", 1, ("job.log:20001",)),
        ("xid-31", "0000:5e:00.0", 1, ("job.log:25001",)),
        ("xid-31", "0000:3b:00.0", 29_998, ("job.log:1",)),
    ]


def test_line_numbers_hold_through_a_storm_of_docker_lines(explain):
    log = docker_json("CUDA error: device-side assert triggered\n" * 20_000 + ERROR + "\n")
    assert explain(log).root.places == ("job.log:20001",)


def test_a_storm_of_short_errors_is_not_rejoined_line_by_line(explain):
    storm = "".join(f"{rank:04}: CUDA error: device-side assert triggered\n" for rank in range(1000))
    with mock.patch.object(Matcher, "hits", autospec=True, side_effect=Matcher.hits) as hits:
        findings = explain(storm + "\nthe kernel made an illegal\nmemory access\n" * 20).findings
    assert {found.cause: found.count for found in findings} == {
        "device_assert": 1000,
        "illegal_memory_access": 20,
    }
    assert hits.call_count < 500


def test_invented_addresses_cannot_grow_the_report_without_bound(explain):
    log = "".join(f"NVRM: Xid (PCI:{domain:04x}:3b:00): 31, x\n" for domain in range(2000))
    diagnosis = explain(log + "NVRM: Xid (PCI:0000:5e:00): 79, x\n")
    assert diagnosis.root.cause == "gpu_lost"
    assert len(diagnosis.findings) < 510


@pytest.mark.parametrize("filler", [FILLER, FILLER.replace("\n", " "), "x"])
def test_memory_does_not_grow_with_the_log(classifier, explain, filler):
    explain(LOG)
    megabyte = filler.encode() * (2**20 // len(filler))
    tracemalloc.start()
    root = classifier.explain([("big", [megabyte] * 24 + [ERROR.encode()])]).root
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert root.cause == "label_out_of_range"
    assert peak < 8 << 20


def test_a_counter_that_leaves_zero_in_a_storm_of_harmless_lines_is_seen(explain):
    line = "amdgpu 0000:43:00.0: amdgpu: {} uncorrectable hardware errors detected\n"
    root = explain(line.format(0) * 10_000 + line.format(3) + line.format(0)).root
    assert (root.cause, root.count, root.places) == ("ecc_uncorrectable", 1, ("job.log:10001",))


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_curly_quotes_in_utf16_without_a_mark(explain, encoding):
    assert explain("RuntimeError: Couldn\u2019t load custom C++ ops\r\n".encode(encoding)).root


@pytest.mark.parametrize("lines", [2700, 4000, 50_000])
def test_wrapped_lines_are_rejoined_at_the_end_of_a_long_log(explain, lines):
    root = explain(FILLER * lines + " 1%\r 2%\nthe kernel made an illegal\nmemory access\nbye\n").root
    assert (root.cause, root.places, root.count) == ("illegal_memory_access", (f"job.log:{lines + 2}",), 1)


@pytest.mark.parametrize("prefix", ["", " 3: ", "Mar 02 10:11:12 gpu7 train[4411]: ", "[rank2]: "])
def test_a_bare_killed_is_seen_behind_any_prefix(explain, prefix):
    assert explain(f"{prefix}Killed\n").root.cause == "host_out_of_memory"


def test_a_line_that_was_harmless_all_through_a_storm_can_gain_a_context(explain):
    error = "IndexError: tuple index out of range\n"
    root = explain(error * 30_000 + "in set_rng_state_all\n" + error).root
    assert (root.cause, root.count, root.places) == ("device_count_mismatch", 1, ("job.log:30002",))
