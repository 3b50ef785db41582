"""Records of /dev/kmsg, written as the kernel's printk.c writes them."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuwatchd.host.kmsg import KernelLog, KernelRecord, parse_record
from tests.support.strategies import cut, damaged, offsets, seeded

FORGED = b"\n3,1,1,-;NVRM: Xid (PCI:0000:1a:00): 79"


@st.composite
def records(draw):
    """A record's bytes and what they mean."""
    facility, level = draw(st.sampled_from([0, 0, 1, 3, 255])), draw(st.integers(0, 7))
    sequence, microseconds = draw(st.integers(0, 2**64 - 1)), draw(st.integers(0, 2**52))
    flags = draw(st.sampled_from(["-", "c", "+", "-,caller=T412"]))
    words = draw(st.binary(max_size=20) | st.just(FORGED))
    text = "".join(chr(byte) if 32 <= byte < 127 and byte != 92 else f"\\x{byte:02x}" for byte in words)
    keys = draw(st.sampled_from(["", " SUBSYSTEM=pci\n DEVICE=+pci:0000:1a:00.0\n", " K=3,1,1,-;x\n"]))
    data = f"{facility * 8 + level},{sequence},{microseconds},{flags};{text}\n{keys}".encode()
    return data, KernelRecord(sequence, microseconds / 1e6, "" if facility else text)


@pytest.fixture
def follow(tmp_path):
    (tmp_path / "dev").mkdir()

    def follow(pieces, limit):
        log, found = KernelLog(tmp_path), []
        with log.path.open("wb", buffering=0) as file:
            for piece in pieces:
                file.write(piece)
                while batch := log.read(limit):
                    found += batch
        log.close()
        return found

    return follow


@seeded(80)
@given(st.lists(records(), max_size=6), offsets, st.integers(1, 5))
def test_each_record_is_read_once_however_it_arrives_and_only_the_kernel_speaks(follow, written, cuts, limit):
    pieces = cut(b"".join(data for data, _ in written), cuts)
    assert follow(pieces, limit) == [meaning for _, meaning in written]


@seeded(50)
@given(st.binary(max_size=40) | st.just(b"x" * 200_000), records())
def test_nonsense_does_not_cost_the_next_record(follow, nonsense, record):
    assert follow([nonsense + b"\n" + record[0]], 10)[-1] == record[1]


@seeded()
@given(damaged(b"3,812,5140900,-;amdgpu: ring gfx timeout", [b",", b";", b"-", b"9" * 30, b" "]))
def test_a_damaged_record_says_only_what_it_holds(line):
    if record := parse_record(line):
        head, _, text = line.partition(b";")
        assert record.sequence == int(head.split(b",")[1])
        assert record.message == (text.decode(errors="replace") if int(head.split(b",")[0]) < 8 else "")
