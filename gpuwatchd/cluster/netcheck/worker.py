"""A process in the lab's environment, as `netcheck` starts and follows it."""

import secrets
from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import Struct

from gpuwatchd.model.environment import Environment
from gpuwatchd.probing.interpreter import switch_to, worker_variables
from gpuwatchd.probing.payload import BOOTSTRAP, payload
from gpuwatchd.process.child import Child
from gpuwatchd.worker.protocol import message_in

# Not a probe's tag: to a daemon on the node these processes are a job, which its own workers give way to.
_TAG_PREFIX = "gpuwatchd-netcheck"
_ENDS = ("failed", "no_torch", "done", "exit")


class Message(Struct, frozen=True):
    """Any message of these workers. Each kind fills in a few fields."""

    kind: str
    values: dict[str, str] = {}
    bytes_per_second: float | None = None
    wrong: str | None = None
    cause: str | None = None
    message: str = ""
    traceback: str = ""
    status: int = 0


class Worker:
    """One worker, with the latest message of each kind that it has sent."""

    def __init__(
        self, environment: Environment, request: Mapping[str, Any], variables: Mapping[str, str | None]
    ) -> None:
        self._tag = f"{_TAG_PREFIX}-{secrets.token_hex(6)}"
        self.said: dict[str, Message] = {}
        self._is_gone = False
        wanted = environment.variables | dict(variables)
        argv = [*environment.argv, "-c", BOOTSTRAP, self._tag]
        self._child = Child(argv, env=worker_variables(environment, wanted), user=switch_to(environment))
        self._child.send(payload({**request, "tag": self._tag, "variables": wanted}))

    @property
    def has_ended(self) -> bool:
        return any(kind in self.said for kind in _ENDS) or self._is_gone

    @property
    def output(self) -> str:
        return self._child.output.text() + self.said.get("failed", Message("")).traceback

    def order(self, order: object) -> None:
        self._child.send(msgspec.json.encode(order) + b"\n")

    def listen(self, timeout: float) -> None:
        # Asked first, so that whatever it said before it ended has been read by the time that shows.
        self._is_gone = self._child.ended()
        for line in self._child.read_lines(timeout):
            if body := message_in(line, self._tag):
                message = msgspec.json.decode(body, type=Message)
                self.said[message.kind] = message
            else:
                self._child.output.add(line + b"\n")

    def death(self) -> str:
        """How it ended, once it has been stopped."""
        if "no_torch" in self.said:
            return "torch is not installed in its Python"
        if "failed" in self.said:
            return self.said["failed"].message
        status = self.said["exit"].status if "exit" in self.said else self._child.returncode or 0
        return f"it died of signal {-status}" if status < 0 else f"it exited with status {status}"

    def stop(self) -> None:
        self._child.stop()
        self.listen(0)
