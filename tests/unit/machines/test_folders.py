"""Which folder a machine gets, where several share one."""

import contextlib
import os
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from gpuwatchd.config.settings import HistorySettings
from gpuwatchd.machines import cards
from gpuwatchd.machines.folders import StateFolder
from gpuwatchd.machines.identity import read_identity
from gpuwatchd.model.gpu import Gpu
from gpuwatchd.model.records import KnownGpu
from gpuwatchd.state.storage.database import Store
from gpuwatchd.state.storage.folder import open_state_file
from gpuwatchd.state.storage.status_socket import status_listener
from tests.support.doubles.sysfs import Sysroot

FILES = {
    "boot": "proc/sys/kernel/random/boot_id",
    "name": "proc/sys/kernel/hostname",
    "id": "etc/machine-id",
    "board": "sys/class/dmi/id/product_uuid",
}
BOARD, OTHER_BOARD = "4c4c4544-0042-3510-8052-b4c04f4e3132", "4c4c4544-0042-3510-8052-b4c04f4e3133"
FILLER_BOARD = "03000200-0400-0500-0006-000700080009"
THIS_BOOT = read_identity("/").boot_id
# Each letter of `cards` is a card's UUID, and "?" a card without its driver.
A = {"boot": "1", "name": "a", "id": "a", "cards": "ab"}


class Site:
    def __init__(self, folder):
        self._folder = folder
        self.top = folder / "state"

    def machine(self, tree="root", cards="", **facts):
        """Machines with the same `tree` are seen at the same path, as real ones all are."""
        shutil.rmtree(self._folder / tree, ignore_errors=True)
        root = Sysroot(self._folder / tree)
        for fact, value in facts.items():
            if value:
                root.write(FILES[fact], value)
        for card in cards:
            root.add_nvidia_card(uuid=f"GPU-{card}", driver=None if card == "?" else "nvidia")
        return str(root.path)

    def folder(self, sysroot, purpose="observe", **options):
        return StateFolder(top=self.top, purpose=purpose, sysroot=sysroot, **options).path

    def visit(self, **facts):
        return self.folder(self.machine(**facts))

    def write_released_folder(self):
        with contextlib.closing(Store(self.top, HistorySettings())) as store, store.changing() as state:
            for address, card in (("0000:1a:00.0", "a"), ("0000:1b:00.0", "b")):
                gpu = Gpu(id=address, vendor="nvidia", name="A100", uuid=f"GPU-{card}", pci_device_id=0x20B2)
                state.gpus[address] = KnownGpu(gpu=gpu)


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path)


SAME = {
    "has lost its cards": ({}, {"cards": ""}),
    "has lost its cards in a reboot": ({}, {"boot": "2", "cards": ""}),
    "has no driver after a reboot": ({}, {"boot": "2", "cards": "??"}),
    "has new cards": ({}, {"boot": "2", "cards": "cd"}),
    "is diskless and has lost its cards": ({}, {"boot": "2", "id": "new", "cards": ""}),
    "has only a boot id, and has lost its cards": ({"name": "", "id": ""}, {"boot": "2", "cards": ""}),
    "is renamed and has lost a card": ({}, {"boot": "2", "name": "new", "cards": "a"}),
    "is renamed and reimaged": ({}, {"tree": "new", "boot": "2", "name": "new", "id": "new"}),
    "is known only by its board": ({"board": BOARD}, {"boot": "2", "name": "new", "id": "new", "cards": ""}),
    "has a new board": ({"board": BOARD}, {"boot": "2", "board": OTHER_BOARD}),
    "is seen from a container": ({"boot": THIS_BOOT}, {"tree": "pod", "name": "pod", "id": "", "cards": ""}),
}
OTHER = {
    "a login node": ({}, {"boot": "2", "name": "login", "id": "login", "cards": ""}),
    "a cloned login node": ({}, {"boot": "2", "name": "login", "cards": ""}),
    "a clone": ({}, {"boot": "2", "name": "b", "cards": "cd"}),
    "a clone without its driver": ({}, {"boot": "2", "name": "b", "cards": "??"}),
    "a clone with one of its cards": ({}, {"boot": "2", "name": "b", "cards": "ac"}),
    "a namesake": ({}, {"boot": "2", "id": "b", "cards": "cd"}),
    "another localhost": ({"name": "localhost"}, {"boot": "2", "id": "b", "cards": ""}),
    "another board": ({"board": BOARD, "name": ""}, {"boot": "2", "board": OTHER_BOARD, "cards": ""}),
    "a board with the same filler": ({"board": FILLER_BOARD}, {"boot": "2", "name": "b", "cards": ""}),
    "a bare tree": ({"name": "", "id": ""}, {"tree": "other", "cards": ""}),
    "a bare tree with other cards": ({"name": "", "id": ""}, {"tree": "other", "cards": "cd"}),
}


@pytest.mark.parametrize(("first", "change"), SAME.values(), ids=SAME)
def test_a_machine_keeps_its_folder_when_it(site, first, change):
    assert [site.visit(**A | first), site.visit(**A | first | change)] == [site.top] * 2


@pytest.mark.parametrize(("first", "change"), OTHER.values(), ids=OTHER)
def test_a_sub_folder_of_its_own_goes_to(site, first, change):
    own, other, own_again, other_again = (site.visit(**A | first | each) for each in ({}, change) * 2)
    assert (own, other.parent, own_again, other_again) == (site.top, site.top / "machines", site.top, other)


def test_a_container_does_not_make_the_folder_forget_its_host(site):
    site.visit(**A | {"boot": THIS_BOOT})
    for number in range(10):
        site.visit(tree="pod", boot=THIS_BOOT, name=f"pod-{number}")
    assert site.visit(**A | {"cards": ""}) == site.top


def test_cards_whose_driver_came_late_are_remembered(site):
    site.visit(**A | {"cards": "??"})
    site.visit(**A)
    assert site.visit(boot="2", name="new", id="new", cards="ab") == site.top


def test_hosts_that_swap_names_follow_their_cards_but_not_one_that_is_given_a_card(site):
    b = site.visit(**A) and site.visit(boot="2", name="b", id="a", cards="cd")
    assert site.visit(boot="3", name="a", id="a", cards="cd") == b
    c = site.visit(boot="4", name="c", id="c", cards="e")
    assert site.visit(boot="5", name="c", id="c", cards="ab") == c


def test_a_partitioned_amd_card_is_known_by_any_of_its_ids(tmp_path):
    root = Sysroot(tmp_path)
    card = root.add_amd_card(partitions=2, unique_id=0xAB)
    card.write("unique_id", "00000000000000cd")
    assert cards.read_cards(str(tmp_path)) == {"0000:63:00": ("GPU-00000000000000ab", "GPU-00000000000000cd")}


def test_a_wedged_driver_costs_only_its_cards_uuid(tmp_path, monkeypatch):
    monkeypatch.setattr(cards, "_READ_SECONDS", 1.5)
    root = Sysroot(tmp_path)
    wedged = tmp_path / f"proc/driver/nvidia/gpus/{root.add_nvidia_card().id}/information"
    root.add_nvidia_card(uuid="GPU-b")
    wedged.unlink()
    os.mkfifo(wedged)
    assert cards.read_cards(str(tmp_path)) == {"0000:1b:00": ("GPU-b",)}


def test_the_name_that_the_kernel_gives_a_container_is_not_the_hosts(site, tmp_path):
    sysroot = site.machine(name=socket.gethostname())
    (tmp_path / "root/etc").mkdir()
    (tmp_path / "root/etc/hostname").write_text("Node7\n")
    assert read_identity(sysroot).host_name == "node7"


def test_machines_that_start_together_get_a_folder_each(site):
    sysroots = [site.machine(tree=name, boot=name, name=name) for name in "abcdef"]
    with ThreadPoolExecutor(12) as pool:
        folders = list(pool.map(site.folder, sysroots * 2))
    assert (len(set(folders)), folders[:6], site.top in folders) == (6, folders[6:], True)


@pytest.mark.parametrize("cards", ["ab", "b", "??"])
def test_a_released_folder_waits_for_the_machine_whose_gpus_it_holds(site, cards):
    site.write_released_folder()
    others = [site.visit(boot="2", name="login"), site.visit(boot="3", name="b", cards="cd")]
    others.append(site.visit(boot="4", name="b", cards="??"))
    assert (site.top in others, site.visit(**A | {"cards": cards})) == (False, site.top)


def test_the_services_released_folder_is_its_machines_even_with_every_gpu_gone(site):
    site.write_released_folder()
    assert site.folder(site.machine(boot=THIS_BOOT), is_system=True) == site.top


def test_a_garbled_owner_is_found_again_by_its_gpus(site):
    site.write_released_folder()
    (site.top / "machine.json").write_text("{")
    assert site.visit(**A) == site.visit(**A | {"boot": "2", "cards": ""}) == site.top


@pytest.mark.parametrize("purpose", ["ask", "read", "change"])
def test_a_command_without_a_sysroot_reaches_the_daemon_or_else_its_state(site, purpose):
    site.visit(**A)
    owner = (site.top / "machine.json").read_bytes()
    other = site.visit(boot="2", name="b", id="b")
    with status_listener(other):
        assert site.folder(None, purpose) == other
    assert (site.folder(None, purpose), (site.top / "machine.json").read_bytes()) == (site.top, owner)


def test_a_pause_on_another_kernel_stays_out_of_the_folder_but_its_history_can_be_read(site):
    site.visit(**A)
    owner = site.top / "machine.json"
    owner.write_text(owner.read_text().replace(THIS_BOOT, "elsewhere"))
    assert site.folder(None, "read") == site.top
    assert site.folder(None, "read", is_default=True) != site.top
    assert site.folder(None, "change").parent == site.top / "machines"


@pytest.mark.skipif(bool(cards.card_files("/")), reason="needs a machine without GPUs")
def test_a_pause_before_the_first_start_reaches_a_daemon_with_a_sysroot(site):
    assert site.folder(None, "change") == site.visit(**A) == site.top


def test_a_look_alike_tree_stays_out_of_a_running_daemons_folder(site):
    with status_listener(site.visit(**A)):
        assert site.visit(**A | {"tree": "copy"}) != site.top


@pytest.mark.parametrize("purpose", ["ask", "read"])
def test_looking_creates_nothing(site, purpose):
    assert (site.folder(site.machine(**A), purpose), site.top.exists()) == (site.top, False)


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_root_hands_a_sub_folder_to_the_owner_and_follows_no_link_in_its_place(site, tmp_path):
    site.top.mkdir()
    os.chown(site.top, 65534, 65534)
    site.visit(**A)
    other = site.visit(boot="2", name="b", id="b")
    assert {path.stat().st_uid for path in site.top.rglob("*")} == {65534}
    shutil.rmtree(other)
    other.symlink_to(tmp_path)
    with pytest.raises(NotADirectoryError):
        open_state_file(other / "state.db")


@pytest.mark.parametrize("is_first", [True, False], ids=["the top folder", "a sub-folder"])
def test_a_renamed_host_finds_its_folder_again_once_its_driver_is_up(site, is_first):
    if not is_first:
        site.visit(boot="0", name="login", id="login")
    own, renamed = site.visit(**A), A | {"boot": "2", "name": "new"}
    assert site.visit(**renamed | {"cards": "??"}) != own
    assert site.visit(**renamed) == site.folder(site.machine(**renamed), "change") == own
    assert site.visit(**renamed | {"boot": "3"}) == own


@pytest.mark.parametrize(("cards", "keeps"), [("??", True), ("", False), ("cd", False)])
def test_a_renamed_service_needs_no_uuid_but_a_clone_of_its_disk_starts_afresh(site, cards, keeps):
    site.write_released_folder()
    site.visit(**A)
    sysroot = site.machine(**A | {"boot": "2", "name": "new", "cards": cards})
    assert (site.folder(sysroot, is_system=True) == site.top) == keeps
