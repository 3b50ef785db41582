"""A node as Slurm's controller knows it, through scontrol."""

import os
import pwd
import re
import subprocess
from dataclasses import dataclass, replace

from gpuwatchd.model.errors import UsageError

_ANSWER_SECONDS = 15
_STATE = re.compile(r"^   State=(\S+)", re.MULTILINE)
_NAME = re.compile(r"NodeName=(\S+)")
_PARTITIONS = re.compile(r"^   Partitions=(\S+)", re.MULTILINE)
_GPU_GRES = re.compile(r"^   Gres=(?:\S*,)?gpu\b", re.MULTILINE)
# scontrol appends [user@time] to a reason's first line, and indents any further lines.
_REASON = re.compile(r"^   Reason=(.*?)(?: \[([^\s\]]+)@(\d+)\])?$((?:\n {4}.*)*)", re.MULTILINE)


@dataclass(frozen=True, kw_only=True)
class Node:
    """A node's state and drain reason, as `scontrol show node` reports them."""

    # The base state and the flags, such as IDLE and DRAIN.
    states: frozenset[str]
    reason: str = ""
    # Whether this account set the reason, and its Unix time.
    own_reason: bool = False
    reason_time: int = 0
    name: str = ""
    partitions: frozenset[str] = frozenset()
    has_gpus: bool = False


def parse_node(text: str, user: str) -> Node:
    state, reason = _STATE.search(text), _REASON.search(text)
    if state is None:
        raise UsageError(f"scontrol's answer gives no state for the node: {text!r:.200}")
    name, partitions = _NAME.match(text), _PARTITIONS.search(text)
    node = Node(
        states=frozenset(state[1].split("+")),
        name=name[1] if name else "",
        partitions=frozenset(partitions[1].split(",") if partitions else ()),
        has_gpus=bool(_GPU_GRES.search(text)),
    )
    if reason is None:
        return node
    return replace(
        node,
        reason=reason[1] + reason[4],
        own_reason=reason[2] == user,
        reason_time=int(reason[3] or 0),
    )


def _user() -> str:
    return pwd.getpwuid(os.getuid()).pw_name


class Controller:
    """A client of Slurm's controller that shows nodes, and drains and undrains one, through scontrol."""

    def __init__(self, scontrol: str, node: str | None) -> None:
        if not node:
            raise UsageError("SLURMD_NODENAME is not set; outside slurmd, name the node with --node")
        # To scontrol, ALL and a range mean many nodes.
        if not re.fullmatch(r"\w[\w.-]*", node, re.ASCII) or node.upper() == "ALL":
            raise UsageError(f"{node!r:.60} is not the name of one node; correct --node")
        self._scontrol = scontrol
        self.node = node

    def show(self) -> Node:
        return parse_node(self._ask("show", "node", self.node), _user())

    def show_all(self) -> list[Node]:
        texts, user = re.split(r"^(?=NodeName=)", self._ask("show", "node"), flags=re.MULTILINE), _user()
        return [parse_node(text, user) for text in texts if text.startswith("NodeName=")]

    def drain(self, reason: str) -> None:
        self._ask("update", f"nodename={self.node}", "state=drain", f"reason={reason}")

    def undrain(self) -> None:
        # RESUME would also revive a node that has gone down since `show`, and cancel a reboot.
        self._ask("update", f"nodename={self.node}", "state=undrain")

    def _ask(self, *words: str) -> str:
        command = f"`{self._scontrol} {words[0]}`"
        # SCONTROL_* would change the layout of the answer.
        variables = {name: value for name, value in os.environ.items() if not name.startswith("SCONTROL_")}
        try:
            done = subprocess.run(
                [self._scontrol, *words],
                env=variables | {"SLURM_TIME_FORMAT": "%s"},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                errors="replace",
                timeout=_ANSWER_SECONDS,
            )
        except OSError as error:
            raise UsageError(f"cannot run {command}: {error.strerror}; say where scontrol is") from None
        except subprocess.TimeoutExpired:
            raise UsageError(f"{command} gave no answer within {_ANSWER_SECONDS}s") from None
        if done.returncode:
            raise UsageError(f"{command} failed: {done.stderr.strip() or done.stdout.strip():.300}")
        return done.stdout
