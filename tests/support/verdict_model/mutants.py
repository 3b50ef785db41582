"""Ways to undo one safeguard each, for showing that the random sequences would notice its loss."""

import dataclasses

from gpuwatchd.diagnosis import blame
from gpuwatchd.engine import probe_records
from gpuwatchd.model.gpu import Gpu
from gpuwatchd.state.conditions import cards, controls, maintenance, probes, proof, stalls


def _without_other_environments(step, probed):
    return dataclasses.replace(controls.context_of(step, probed), environments=(), stored=())


def _forget(step, card):
    gone = {key for key, known in step.state.gpus.items() if known.gpu.pci_address == card}
    step.state.conditions = {key: each for key, each in step.state.conditions.items() if each.gpu not in gone}
    for key in gone:
        del step.state.gpus[key]


def _limits(cause, **limit):
    return stalls._LIMITS | {cause: stalls._Limit(**limit)}


# Each is the rule that must break, and then an object, its attribute, and what replaces that.
MUTANTS = {
    "maintenance counts": ("rule 2", maintenance, "windows", lambda step: []),
    "one environment's word drains": ("rule [23]", blame, "_is_confirmed", lambda *_: True),
    "a narrowed run lacks controls": ("rule [23]", probes, "context_of", _without_other_environments),
    "stalls add up": (
        "rule 2",
        stalls,
        "_LIMITS",
        _limits("gpu_hang", samples=1, seconds=120, longest_gap=1e9),
    ),
    "one unknown error is a loss": (
        "rule 2",
        stalls,
        "_LIMITS",
        _limits("gpu_lost", samples=1, seconds=0, longest_gap=60),
    ),
    "a short deadline is stored": ("rule 2", probe_records, "without_timeouts", lambda run: run),
    "passes outlive the driver": (
        "rule 1",
        cards,
        "_is_new_driver_load",
        lambda before, gpu, _: before.shelved or "lost" in (before.gpu.state, gpu.state),
    ),
    "an absent excluded card is forgotten": ("rule [145]", cards, "_shelve", _forget),
    "a card is known by its partition": (
        "rule [124]",
        Gpu,
        "is_same_card",
        lambda one, other: bool(one.uuid) and one.uuid == other.uuid,
    ),
    "the quick level is proof enough": ("rule [14]", proof, "FULL_PROBES", proof.QUICK_PROBES),
}
