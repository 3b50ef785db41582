"""The daemon's main thread: start, signals, reloads and stop."""

import asyncio
import concurrent.futures
import contextlib
import ipaddress
import logging
import os
import signal
import socket
import threading
import time
from collections.abc import Callable
from typing import NamedTuple, TypeVar
from urllib.parse import urlsplit

from gpuwatchd.config.loader import Configuration
from gpuwatchd.daemon.log_output import LogOutput
from gpuwatchd.daemon.publisher import Publisher
from gpuwatchd.daemon.service import Service
from gpuwatchd.daemon.status_sender import StatusSender
from gpuwatchd.daemon.systemd import Notifier
from gpuwatchd.diagnosis.logs import Classifier
from gpuwatchd.engine.preflight import check_configuration
from gpuwatchd.export.web.access import Access, load_access
from gpuwatchd.export.web.listener import listening_socket
from gpuwatchd.export.web.messages import Reply
from gpuwatchd.export.web.server import HEALTH_PATH, HttpServer
from gpuwatchd.model.errors import UsageError
from gpuwatchd.model.text import printable
from gpuwatchd.process.heap import share_one_heap
from gpuwatchd.state.storage.database import Store
from gpuwatchd.state.storage.disk import require_state_folder
from gpuwatchd.state.storage.locks import daemon_lock
from gpuwatchd.state.storage.opening import apply_history_limits, open_store
from gpuwatchd.state.storage.status_socket import status_listener
from gpuwatchd.state.storage.summary_socket import summary_listener

logger = logging.getLogger(__name__)

# So that the first scrape already lists the GPUs, unless a driver hangs.
_FIRST_SAMPLE_SECONDS = 2
# Under the 90 s for which systemd waits by default.
_RELOAD_SECONDS = 60
# Over what an orderly stop can take, and under the unit's TimeoutStopSec.
_STOP_SECONDS = 30
_LIVENESS_SECONDS = 1

Loader = Callable[[], Configuration]
T = TypeVar("T")


class _Prepared(NamedTuple):
    """A checked configuration, with the log rules and the access files that it names already loaded."""

    configuration: Configuration
    classifier: Classifier
    access: Access


class _Stopped(BaseException):
    """SIGTERM or SIGINT came while we were waiting for something else."""


class _Signals:
    """Turns SIGTERM and SIGINT into `_Stopped`, and SIGHUP into a reload."""

    def __init__(self, log: LogOutput) -> None:
        self._log = log
        loop = asyncio.get_running_loop()
        self._stop, self._reload = asyncio.Event(), asyncio.Event()
        loop.add_signal_handler(signal.SIGTERM, self._on_stop)
        loop.add_signal_handler(signal.SIGINT, self._on_stop)
        loop.add_signal_handler(signal.SIGHUP, self._reload.set)

    async def next_reload(self) -> None:
        await self._unless_stopped(asyncio.create_task(self._reload.wait()), None)
        self._reload.clear()

    async def abandonable(self, work: Callable[[], T], timeout: float | None = None) -> T:
        """Run what may block for ever, as on a dead file server, on a thread that no one will join."""
        outcome: concurrent.futures.Future[T] = concurrent.futures.Future()
        outcome.set_running_or_notify_cancel()

        def attempt() -> None:
            try:
                outcome.set_result(work())
            except Exception as error:
                outcome.set_exception(error)

        threading.Thread(target=attempt, name="load", daemon=True).start()
        return await self._unless_stopped(asyncio.wrap_future(outcome), timeout)

    def _on_stop(self) -> None:
        if not self._stop.is_set():
            threading.Thread(target=self._exit_if_stuck, name="exit", daemon=True).start()
        self._stop.set()

    def _exit_if_stuck(self) -> None:
        """Python joins a pool's threads as it exits, and closing waits for a stuck thread's locks."""
        time.sleep(_STOP_SECONDS)
        logger.error("a thread did not stop within %d s; exiting without it", _STOP_SECONDS)
        self._log.flush()
        os._exit(0)

    async def _unless_stopped(self, work: "asyncio.Future[T]", timeout: float | None) -> T:
        stop = asyncio.create_task(self._stop.wait())
        await asyncio.wait((work, stop), timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
        stop.cancel()
        is_unfinished = work.cancel()
        if self._stop.is_set():
            raise _Stopped
        if is_unfinished:
            raise UsageError(
                f"reading the configuration took over {timeout} s; check the disks that it names"
            )
        return work.result()


def run_daemon(load: Loader) -> None:
    """Serve until SIGTERM or SIGINT. `load` is called again on each SIGHUP."""
    # This must happen before the first thread starts.
    share_one_heap()
    log = LogOutput()
    try:
        with contextlib.suppress(_Stopped):
            asyncio.run(_run(load, Notifier(), log))
    finally:
        log.flush()


def _prepare(configuration: Configuration) -> _Prepared:
    classifier = check_configuration(configuration, must_start="none")
    return _Prepared(configuration, classifier, load_access(configuration.settings.serving))


async def _run(load: Loader, notifier: Notifier, log: LogOutput) -> None:
    signals = _Signals(log)
    configuration = await signals.abandonable(load)
    log.use(configuration.settings.log_format)
    prepared = await signals.abandonable(lambda: _prepare(configuration))
    folder, address = configuration.state_dir, configuration.address
    with contextlib.ExitStack() as resources:
        # Lock first. A daemon on the same state folder has the port and the database too, and the errors from
        # those would not say why.
        require_state_folder(folder)
        lock = daemon_lock(folder)
        if not lock.try_acquire():
            raise UsageError(
                f"another gpuwatchd is running with the state folder {folder}; stop it or pass --state-dir"
            )
        resources.callback(lock.release)
        listener = resources.enter_context(listening_socket(address)) if address else None
        store = resources.enter_context(contextlib.closing(open_store(configuration)))
        status_socket = resources.enter_context(status_listener(folder))
        summary_socket = resources.enter_context(summary_listener(folder))
        daemon = _Daemon(prepared, store, notifier, log)
        try:
            await daemon.start(listener, status_socket, summary_socket)
            while True:
                notifier.ready()
                await signals.next_reload()
                notifier.reloading()
                try:
                    await daemon.reload(await signals.abandonable(lambda: _prepare(load()), _RELOAD_SECONDS))
                except Exception as error:
                    await daemon.refuse_reload(error)
        finally:
            notifier.stopping()
            await daemon.stop()


class _Daemon:
    """The running daemon: its service, publisher, HTTP server and sockets."""

    def __init__(self, prepared: _Prepared, store: Store, notifier: Notifier, log: LogOutput) -> None:
        self._prepared = prepared
        self._store = store
        self._log = log
        self._publisher = publisher = Publisher(store, notifier)
        self._service = Service(prepared.configuration, store, prepared.classifier, publisher)
        self._http = HttpServer(
            {
                "/": lambda _: publisher.page(self._problem()),
                "/metrics": publisher.metrics,
                HEALTH_PATH: lambda _: self._healthz(),
                "/api/v1/status": lambda _: publisher.status(),
                "/api/v1/summary": lambda _: publisher.summary(),
            }
        )
        self._senders: list[StatusSender] = []
        self._watchdog = asyncio.create_task(
            notifier.feed_watchdog(lambda: self._service.liveness.watch_has_stalled)
        )
        self._stall_watch = asyncio.create_task(self._watch_for_stalls())

    async def start(
        self,
        listener: socket.socket | None,
        status_socket: socket.socket,
        summary_socket: socket.socket | None,
    ) -> None:
        await asyncio.to_thread(self._publisher.configure, self._prepared.configuration.settings.serving)
        await asyncio.to_thread(self._service.publish)
        self._service.start()
        await asyncio.to_thread(self._service.has_published.wait, _FIRST_SAMPLE_SECONDS)
        self._senders.append(StatusSender(status_socket, lambda: self._publisher.status().body))
        if summary_socket:
            self._senders.append(StatusSender(summary_socket, lambda: self._publisher.summary().body))
        self._serve(self._prepared, listener)

    async def reload(self, new: _Prepared) -> None:
        """Apply all of `new`, or raise and keep the old configuration."""
        old = self._prepared
        if new.configuration.state_dir != old.configuration.state_dir:
            raise UsageError("state_dir cannot change in a reload; restart the daemon")
        self._serve(new)
        try:
            await self._replace_service(new)
        except Exception:
            await self._replace_service(old)
            self._serve(old)
            raise
        self._prepared = new
        self._log.use(new.configuration.settings.log_format)
        logger.info("configuration reloaded")

    async def refuse_reload(self, error: Exception) -> None:
        is_foreseen = isinstance(error, UsageError)
        reason = printable(str(error) if is_foreseen else f"{type(error).__name__}: {error}")
        self._publisher.reload_error = reason
        try:
            await asyncio.to_thread(self._service.publish)
        except Exception:
            logger.exception("cannot publish the state")
        logger.error("reload refused: %s", reason, exc_info=None if is_foreseen else error)

    async def stop(self) -> None:
        logger.info("stopping")
        self._http.close()
        self._stall_watch.cancel()
        for sender in self._senders:
            sender.close()
        await asyncio.to_thread(self._publisher.close)
        await asyncio.to_thread(self._service.stop)
        await asyncio.to_thread(self._service.node_updates.sign_off)

    async def _replace_service(self, prepared: _Prepared) -> None:
        settings = prepared.configuration.settings
        await asyncio.to_thread(self._service.stop)
        await asyncio.to_thread(self._publisher.configure, settings.serving)
        self._publisher.reload_error = None
        await asyncio.to_thread(apply_history_limits, self._store, prepared.configuration)
        service = await asyncio.to_thread(
            Service, prepared.configuration, self._store, prepared.classifier, self._publisher
        )
        service.succeed(self._service)
        self._service = service
        service.start()

    def _serve(self, prepared: _Prepared, listener: socket.socket | None = None) -> None:
        before, access = self._http.url, prepared.access
        self._http.serve(prepared.configuration.address, access, listener)
        url = self._http.url
        if url is None:
            textfile = prepared.configuration.settings.serving.textfile
            logger.info("serving on no port%s", f"; the metrics go to {textfile}" if textfile else "")
            return
        if url != before:
            logger.info("serving %s/metrics", url)
        if (
            access.token
            and not access.tls
            and not ipaddress.ip_address(urlsplit(url).hostname or "").is_loopback
        ):
            logger.warning("the token crosses the network unencrypted; set serving.certificate_file")

    async def _watch_for_stalls(self) -> None:
        """Runs on the event loop, which waits for nothing that could stall the other threads."""
        while True:
            self._publisher.note_stall(self._service.liveness.stall())
            await asyncio.sleep(_LIVENESS_SECONDS)

    def _problem(self) -> str | None:
        return self._service.liveness.problem()

    def _healthz(self) -> Reply:
        problem = self._problem()
        return Reply(503, f"{problem}\n".encode()) if problem else Reply(200, b"ok\n")
