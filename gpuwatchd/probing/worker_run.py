"""Supervising one worker process from its start to its end."""

import contextlib
import os
import secrets
import signal
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal, Protocol

from gpuwatchd.config.durations import Duration
from gpuwatchd.config.settings import ProbeSettings
from gpuwatchd.model.environment import Environment, OpenedDevice, Software
from gpuwatchd.model.errors import UsageError
from gpuwatchd.model.gpu import CPU, Gpu
from gpuwatchd.probing import messages
from gpuwatchd.probing.environment_files import SHORT_TIMEOUT, EnvironmentFiles, FilesError, Interrupted
from gpuwatchd.probing.images import remove_container, start_command
from gpuwatchd.probing.installation import CHANGED, MISSING
from gpuwatchd.probing.interpreter import switch_to, worker_variables
from gpuwatchd.probing.payload import BOOTSTRAP, payload
from gpuwatchd.probing.pinning import target, vendor_descriptions, visibility_variables
from gpuwatchd.process.child import Child
from gpuwatchd.process.heartbeat import HEARTBEATS
from gpuwatchd.process.survivors import Survivor, kill_tagged
from gpuwatchd.worker.cases import Case
from gpuwatchd.worker.protocol import message_in

_POLL_SECONDS = 0.05
# Listing a few folders takes far less than importing torch from them, and other environments are waiting.
_FILES_TIMEOUT = Duration(30)
# Time for a container to be removed after its worker has gone.
_WRAPPER_EXIT_SECONDS = 5.0
_SENT_SIGNALS = (signal.SIGKILL, signal.SIGTERM)
# A shell or a container's client adds this to the signal that its child died of.
_SIGNAL_STATUS = 128


class Observer(Protocol):
    """Follows a worker's messages and decides whether it must be stopped early."""

    # The prefix of each worker's command-line tag.
    tag: str

    def interruption(self) -> str | None:
        """Why the worker must stop now, if it must. Called many times a second."""

    def on_message(self, message: messages.Message) -> None: ...


@dataclass(frozen=True)
class Death:
    """How a worker ended before it had finished."""

    outcome: Literal["error", "crash", "timeout"]
    message: str
    traceback: str = ""
    cause: str | None = None
    # Ended by SIGKILL or SIGTERM, which no fault of a GPU or a library raises.
    killed: bool = False
    # The interpreter ended before it ran any of our code.
    never_ran: bool = False


@dataclass
class WorkerRun:
    """Everything that one worker process reported, and how it ended."""

    software: Software | None = None
    inspection: dict[str, Any] | None = None
    device: OpenedDevice | None = None
    has_torch: bool = True
    finished: dict[str, messages.Finished] = field(default_factory=dict)
    # The key of the case that started last.
    last_case: str | None = None
    death: Death | None = None
    interruption: str | None = None
    output: str = ""
    survivors: list[Survivor] = field(default_factory=list)
    # The stamp of the environment's files, if they could be read, and whether they changed during the run.
    installation: str | None = None
    saw_change: bool = False


def run_worker(
    environment: Environment,
    task: Literal["locate", "inspect", "probe", "burn"],
    settings: ProbeSettings,
    observer: Observer,
    *,
    gpu: Gpu = CPU,
    peers: Sequence[Gpu] = (),
    cases: Sequence[Case] = (),
    seed: int = 0,
    options: dict[str, Any] | None = None,
    free_bytes: int | None = None,
    orders: Callable[[], bytes | None] = lambda: None,
) -> WorkerRun:
    """Start a worker for `task`, supervise it to its end, and return what it reported.

    `peers` are further GPUs of the same vendor that the worker sees, after `gpu`. `free_bytes` is what `gpu`
    had free before any worker opened it, from which a worker measures the size of its own context.
    The worker may end before the last of `cases`. While a burn's worker waits, `orders` is asked for the line
    to send it, until there is one.
    """
    timeout = _files_timeout(settings)
    files = EnvironmentFiles(environment, timeout, observer.interruption)
    with HEARTBEATS.expected(), contextlib.closing(files):
        tag = f"{observer.tag}-{secrets.token_hex(6)}"
        variables = environment.variables | visibility_variables(gpu, *peers)
        try:
            installation = files.stamp()
            cases, obstacle = _runnable(cases, files)
            if obstacle and not cases:
                return replace(obstacle, installation=installation)
            # Also set outside, for an interpreter that imports torch as it starts.
            outer = worker_variables(environment, variables)
            child = Child(
                [*start_command(environment, tag), "-c", BOOTSTRAP, tag],
                env=outer,
                user=switch_to(environment),
            )
        except Interrupted as reason:
            return WorkerRun(interruption=str(reason))
        except FilesError as error:
            return WorkerRun(
                death=_death_by(error), installation=MISSING if error.kind == "missing" else None
            )
        except UsageError as error:
            return WorkerRun(death=_death_by(error))
        except OSError as error:
            return WorkerRun(death=Death("error", str(error)))
        supervisor = _Supervisor(child, tag, settings, observer, cases)
        try:
            request = {
                "task": task,
                "tag": tag,
                "variables": variables,
                "target": {**target(gpu, *peers), "free_bytes": free_bytes},
                "vendors": vendor_descriptions(),
                "seed": seed,
            }
            child.send(payload({**request, "options": options, "cases": [asdict(case) for case in cases]}))
            supervisor.follow(orders)
        finally:
            supervisor.finish()
            if child.returncode != 0:
                remove_container(environment, tag)
        run = replace(supervisor.run, installation=installation)
        if run.survivors:
            # Even when interrupted, it must be settled whether they are stuck in the files or in the driver.
            files.wait_uninterrupted(min(timeout, SHORT_TIMEOUT))
        last = [case for case in cases if case.key == run.last_case]
        return _checked_afterwards(run, files, [outer.get("HOME", ""), *map(_site_path, last)])


def await_files(environment: Environment, settings: ProbeSettings, stop: threading.Event) -> None:
    """Wait for the files to answer or time out, so that a `run_worker` under a lock need not."""
    files = EnvironmentFiles(environment, _files_timeout(settings), lambda: "stop" if stop.is_set() else None)
    with contextlib.closing(files), contextlib.suppress(FilesError, Interrupted, OSError):
        files.stamp()


def _files_timeout(settings: ProbeSettings) -> Duration:
    return min(settings.startup_timeout, _FILES_TIMEOUT)


def _runnable(cases: Sequence[Case], files: EnvironmentFiles) -> tuple[Sequence[Case], WorkerRun | None]:
    """The cases before the first whose own script or model cannot be used, and that case's failure."""
    for index, case in enumerate(cases):
        try:
            if os.path.isabs(path := _site_path(case)):
                files.check_path(path, is_code="script" in case.options or case.options["trust_remote_code"])
        except FilesError as error:
            # A missing path may exist inside a container. If not, the worker says so.
            if error.kind != "missing":
                return cases[:index], WorkerRun(last_case=case.key, death=_death_by(error))
    return cases, None


def _site_path(case: Case) -> str:
    return str(case.options.get("script") or case.options.get("model") or "")


def _checked_afterwards(run: WorkerRun, files: EnvironmentFiles, other_paths: Sequence[str]) -> WorkerRun:
    """Return `run`, unless the files changed or stopped answering under it, so that it proves nothing.

    `other_paths` are those outside the environment that could have held the worker up, such as its caches'.
    """
    try:
        installation = files.stamp()
        if run.survivors or (run.death and run.death.outcome == "timeout"):
            for path in filter(os.path.isabs, other_paths):
                files.reach(path)
    except Interrupted as reason:
        return WorkerRun(interruption=run.interruption or str(reason))
    except FilesError as error:
        if error.kind == "unreachable":
            return _held_up(run, files, error)
        installation = MISSING
    except OSError as error:
        return run if run.survivors else WorkerRun(death=Death("error", str(error)))
    if run.survivors or installation == run.installation:
        return run
    # The worker may have loaded parts of two torch versions, so its results say nothing about either, or
    # about its GPU.
    return WorkerRun(interruption=run.interruption or CHANGED, saw_change=True)


def _held_up(run: WorkerRun, files: EnvironmentFiles, error: FilesError) -> WorkerRun:
    """A failed start in place of `run`. A worker that waits for its files looks like one on a hung GPU."""
    if run.software:
        return WorkerRun(death=_death_by(error), survivors=run.survivors)
    # They never got as far as the GPU, and SIGKILL is pending, so they need not keep others off it.
    files.wait_for_survivors(run.survivors)
    return WorkerRun(death=_death_by(error))


def _death_by(error: UsageError) -> Death:
    return Death("error", str(error), cause="environment_unavailable")


class _Supervisor:
    def __init__(
        self, child: Child, tag: str, settings: ProbeSettings, observer: Observer, cases: Sequence[Case]
    ) -> None:
        self.run = WorkerRun()
        self._child = child
        self._tag = tag
        self._settings = settings
        self._observer = observer
        self._timeout_factors = {case.key: case.timeout_factor for case in cases}
        self._deadline = time.monotonic() + settings.startup_timeout
        self._forked = False
        self._done = self._is_waiting = False
        self._exit_status: int | None = None

    def follow(self, orders: Callable[[], bytes | None]) -> None:
        while not self._child.ended():
            HEARTBEATS.beat()
            self._read(_POLL_SECONDS)
            if self._is_waiting:
                # It waits for other workers, which have deadlines of their own.
                self._deadline = time.monotonic() + self._case_timeout()
                if line := orders():
                    self._child.send(line + b"\n")
                    self._is_waiting = False
            over = self._done or self._exit_status is not None
            if time.monotonic() > self._deadline:
                if not over:
                    self.run.death = self.run.death or self._timeout()
                return
            if reason := self._observer.interruption():
                self.run.interruption = None if over else reason
                return

    def finish(self) -> None:
        run = self.run
        run.survivors = self._child.stop()
        self._read(0)
        if self._forked and self._exit_status is None:
            # The guard is dead or stuck, and in a container neither it nor its worker is in our group.
            run.survivors += kill_tagged(self._tag)
        run.output = self._child.output.text()
        if not (self._done or run.death or run.interruption):
            run.death = self._unannounced_end()

    def _read(self, timeout: float) -> None:
        stray = []
        for line in self._child.read_lines(timeout):
            body = message_in(line, self._tag)
            message = messages.decode(body) if body else None
            if message is None:
                stray.append(line + b"\n")
            # Whatever still arrives once a deadline has passed must not move the blame to another case.
            elif self.run.death is None or isinstance(message, messages.Exited):
                self._note(message)
                self._move_deadline(message)
                self._observer.on_message(message)
        self._child.output.add(b"".join(stray))

    def _note(self, message: messages.Message) -> None:
        run = self.run
        match message:
            case messages.Forked():
                self._forked = True
            case messages.NoTorch():
                run.has_torch = False
            case messages.Facts(facts):
                run.software = facts
            case messages.Inspected(facts):
                run.inspection = facts
            case messages.Ready(device):
                run.device = device
            case messages.Failed(text, traceback, cause):
                run.death = Death("error", text, traceback, cause)
            case messages.Started(case):
                run.last_case = case
            case messages.Finished(case):
                run.finished[case] = message
            case messages.Done():
                self._done = True
            case messages.Exited(status):
                self._exit_status = status

    def _move_deadline(self, message: messages.Message) -> None:
        self._is_waiting = isinstance(message, messages.Waiting)
        if isinstance(message, messages.Started | messages.Finished | messages.Progress):
            self._deadline = time.monotonic() + self._case_timeout()
        elif isinstance(message, messages.Done | messages.Failed | messages.Exited):
            self._deadline = time.monotonic() + _WRAPPER_EXIT_SECONDS

    def _case_timeout(self) -> Duration:
        return Duration(self._settings.timeout * self._timeout_factors.get(self.run.last_case or "", 1))

    def _timeout(self) -> Death:
        if self.run.last_case:
            return Death("timeout", f"no answer within {self._case_timeout()}")
        step = "opening the GPU" if self.run.software else "starting Python and importing torch"
        return Death("timeout", f"{step} took more than {self._settings.startup_timeout}")

    def _unannounced_end(self) -> Death:
        status = self._child.returncode if self._exit_status is None else self._exit_status
        if status is not None and status < 0:
            return Death(
                "crash", f"the worker died of {_signal_name(-status)}", killed=-status in _SENT_SIGNALS
            )
        if not self._forked:
            message = f"the environment ended with status {status} before a worker started"
            return Death("error", message, never_ran=True)
        outcome: Literal["crash", "error"] = "crash" if self.run.last_case else "error"
        killed = self._exit_status is None and (status or 0) - _SIGNAL_STATUS in _SENT_SIGNALS
        return Death(outcome, f"the worker exited with status {status} without a result", killed=killed)


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
