"""The thread that keeps the node's condition and taint. It only reads the verdict, and cannot change one."""

import contextlib
import logging
import math
import random
import threading
import time

from gpuwatchd.cluster.kubernetes.api import ApiError, NodeApi
from gpuwatchd.cluster.kubernetes.node import keep_condition, keep_taint, tainted_since
from gpuwatchd.cluster.node_verdict import NodeVerdict, node_verdict
from gpuwatchd.config.loader import Configuration
from gpuwatchd.daemon.publisher import Publisher
from gpuwatchd.model.backoff import backoff_seconds
from gpuwatchd.model.status import HostStatus
from gpuwatchd.state.brake import note_brake
from gpuwatchd.state.storage.database import Store

logger = logging.getLogger(__name__)

_POLL_SECONDS = 1.0
# As often as the kubelet renews its own conditions.
_HEARTBEAT_SECONDS = 300
# The first waits, which double. During a fault the brake is tried again, and a removed taint set again.
_FAULT_SECONDS = 60
_RETRY_SECONDS = 10
_FAREWELL_SECONDS = 2


class NodeUpdates:
    """Updates the node when the verdict changes, and now and then besides."""

    def __init__(
        self,
        configuration: Configuration,
        store: Store,
        publisher: Publisher,
        has_published: threading.Event,
        stop: threading.Event,
    ) -> None:
        self._settings = configuration.settings
        self._api = NodeApi(self._settings.kubernetes)
        self._store = store
        self._publisher = publisher
        self._has_published = has_published
        self._stop = stop
        self._has_updated = False
        # What the last update was about, and how often it has been repeated.
        self._tried: object = None
        self._repeats = 0
        self._was_tainted = False
        self._due = -math.inf
        self._updating = threading.Lock()

    def start(self) -> None:
        self._publisher.kubernetes_error = None
        if self._settings.kubernetes.condition:
            # Not one of the service's guarded loops, whose failure turns every GPU `unknown`.
            threading.Thread(target=self._run, name="kubernetes", daemon=True).start()

    def sign_off(self) -> None:
        """As the daemon stops, turn a condition of False into Unknown, since nothing will renew it."""
        if not self._has_updated:
            return

        def withdraw() -> None:
            with self._updating, contextlib.suppress(ApiError):
                keep_condition(self._api, NodeVerdict("unknown", "Stopped", "gpuwatchd is not running"))

        if node_verdict(self._publisher.served_status(), self._settings.policy).state == "ok":
            thread = threading.Thread(target=withdraw, name="kubernetes", daemon=True)
            thread.start()
            thread.join(_FAREWELL_SECONDS)

    def _run(self) -> None:
        while True:
            with self._updating:
                if self._stop.is_set():
                    return
                if self._has_published.is_set():
                    self._poll(self._publisher.served_status())
            time.sleep(_POLL_SECONDS)

    def _poll(self, status: HostStatus) -> None:
        verdict = node_verdict(status, self._settings.policy)
        # A passed round, or the end of a pause, may be what lets the taint go.
        progress = [gpu.last_passed for gpu in status.gpus], [hold.key for hold in status.holds]
        news = (verdict, progress if self._was_tainted else None)
        if news == self._tried and time.monotonic() < self._due:
            return
        failure = self._try_update(status, verdict)
        is_repeat = news == self._tried and bool(failure) == bool(self._publisher.kubernetes_error)
        self._tried, self._repeats = news, self._repeats + 1 if is_repeat else 0
        first = _FAULT_SECONDS if verdict.state == "problem" else _HEARTBEAT_SECONDS
        # One bad rule has every node asking at once, and the brake reads the whole list of nodes.
        wait = backoff_seconds(
            _RETRY_SECONDS if failure else first, doublings=self._repeats, longest=_HEARTBEAT_SECONDS
        )
        self._due = time.monotonic() + wait * random.uniform(0.75, 1)
        if not self._stop.is_set():
            self._publisher.kubernetes_error = failure

    def _try_update(self, status: HostStatus, verdict: NodeVerdict) -> str:
        """Return a note on why it failed, or nothing."""
        try:
            self._update(status, verdict)
        except Exception as error:
            if not isinstance(error, ApiError):
                logger.exception("updating the node failed, and will be tried again")
            return f"The node in Kubernetes is not up to date: {error}."
        self._has_updated = True
        return ""

    def _update(self, status: HostStatus, verdict: NodeVerdict) -> None:
        node = keep_condition(self._api, verdict)
        if self._settings.kubernetes.taint:
            self._was_tainted = tainted_since(node) is not None
            refusal = keep_taint(self._api, node, status, verdict, self._settings.policy)
            if (refusal or status.drain_withheld) and not self._stop.is_set():
                note_brake(self._store, refusal)
