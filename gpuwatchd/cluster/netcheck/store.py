"""The job's key-value store, through which the nodes agree on each round. A worker with torch holds it."""

import time
from collections.abc import Iterable
from typing import Any, TypeVar

import msgspec

from gpuwatchd.cluster.netcheck.launch import Launch
from gpuwatchd.cluster.netcheck.worker import Worker
from gpuwatchd.model.environment import Environment
from gpuwatchd.model.errors import UsageError

_LISTEN_SECONDS = 0.1

T = TypeVar("T")


class CutOff(Exception):
    """This node cannot take part, or no longer hears rank 0. `output` is what its worker printed."""

    def __init__(self, message: str, output: str = "") -> None:
        super().__init__(message)
        self.output = output


def store_address(launch: Launch, timeout: float, name: str) -> dict[str, Any]:
    return {
        "host": launch.master,
        "port": launch.port,
        "timeout": timeout,
        "prefix": f"{launch.prefix}/{name}",
    }


class Store:
    """Values by topic and rank. Each call is answered within `timeout`, or raises CutOff."""

    def __init__(self, launch: Launch, environment: Environment, timeout: float) -> None:
        request = {
            "task": "store",
            "store": store_address(launch, timeout, "nodes"),
            "serve": launch.serves_store,
        }
        self._worker = Worker(environment, request, {})
        self._environment = environment
        self._timeout = timeout
        self._address = f"{launch.master}:{launch.port}"
        self._serves = launch.serves_store

    def connect(self) -> None:
        if not self._heard("ready"):
            if "no_torch" in self._worker.said:
                raise UsageError(
                    f"{self._environment.name} has no torch; name the job's Python with --python"
                )
            raise self._cut_off(f"torch did not load in {self._environment.name}")
        if not self._heard("answer"):
            raise self._cut_off(
                f"cannot listen on {self._address}"
                if self._serves
                else f"rank 0 at {self._address} never answered: it did not start, or is out of reach"
            )

    def put(self, topic: str, rank: int, value: object) -> None:
        self._ask({f"{topic}/{rank}": msgspec.json.encode(value).decode()}, [])

    def get(self, topic: str, ranks: Iterable[int], kind: type[T]) -> dict[int, T]:
        """The values by rank, without those of `ranks` that have put none yet."""
        keys = {f"{topic}/{rank}": rank for rank in ranks}
        try:
            values = self._ask({}, list(keys)).items()
            return {keys[key]: msgspec.json.decode(value, type=kind) for key, value in values}
        except msgspec.DecodeError as error:
            raise UsageError(
                f"cannot read another node's {topic} ({error}); use one release on all"
            ) from None

    def close(self) -> None:
        self._worker.stop()

    def _ask(self, put: dict[str, str], get: list[str]) -> dict[str, str]:
        self._worker.said.pop("answer", None)
        self._worker.order({"put": put, "get": get})
        if not self._heard("answer"):
            raise self._cut_off(f"rank 0 at {self._address} no longer answers")
        return self._worker.said["answer"].values

    def _heard(self, kind: str) -> bool:
        deadline = time.monotonic() + self._timeout
        while not (kind in self._worker.said or self._worker.has_ended or time.monotonic() > deadline):
            self._worker.listen(_LISTEN_SECONDS)
        return kind in self._worker.said

    def _cut_off(self, what: str) -> CutOff:
        has_ended = self._worker.has_ended
        self._worker.stop()
        why = self._worker.death() if has_ended else f"waited {self._timeout:g}s"
        return CutOff(f"{what} ({why})", self._worker.output)
