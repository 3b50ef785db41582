"""amdgpu.ids, by libdrm's rules."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuwatchd.worker.stack.ids_table import card_key, read_table
from tests.support.stack import MI210, TABLE
from tests.support.strategies import damaged, seeded

cards = st.tuples(st.sampled_from([0x740F, 0x74A1, 0xF]), st.sampled_from([0, 2, 0xC1]))
names = st.text("AMD Instinct/210\u00ae", min_size=1, max_size=12).map(str.strip).filter(bool)
SPELLINGS = ("{:04X},\t{:02X},\t{}\n", "{:x},{:x},{}\n", " {:#x}, {:#x},  {}\n", "\n# x\n{:X},{:X},{},x\n")


@pytest.fixture
def look_up(tmp_path):
    def look_up(data, key):
        (tmp_path / "amdgpu.ids").write_bytes(data)
        table = read_table(str(tmp_path / "amdgpu.ids"), [key])
        return table["names"].get(key), table["faults"].get(key)

    return look_up


@seeded()
@given(st.lists(st.tuples(cards, names, st.sampled_from(SPELLINGS)), min_size=1, max_size=6), cards)
def test_a_card_has_the_name_of_its_first_entry(look_up, entries, card):
    text = "# Cards\n1.0.0\n" + "".join(spelling.format(*key, name) for key, name, spelling in entries)
    expected = next((name for key, name, _ in entries if key == card), None)
    assert look_up(text.encode(), card_key(*card)) == (expected, None)


@seeded(30)
@given(
    st.sampled_from(["\n", "\r\n", "\r"]), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]), st.booleans()
)
def test_a_table_saved_another_way_works_or_the_cause_is_named(look_up, ending, encoding, bare):
    text = TABLE[TABLE.index("1.0.0") :] if bare else TABLE
    name, fault = look_up(text.replace("\n", ending).encode(encoding), MI210)
    cause = {"utf-8": "carriage returns", "utf-8-sig": "byte order mark", "utf-16": "UTF-16"}[encoding]
    assert name == "AMD Instinct MI210" or cause in fault


@seeded()
@given(damaged(TABLE.encode(), [b",", b"\n", b"#", b"740F", b"x" * 5000, b"\r"]))
def test_a_damaged_table_gives_a_name_that_it_holds_or_a_short_fault(look_up, data):
    name, fault = look_up(data, MI210)
    assert not (name and fault)
    assert (name or "") in data.decode(errors="replace")
    assert len(name or "") <= 200
    assert len(fault or "") < 1000
