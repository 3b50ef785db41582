"""The daemon's main thread: sockets, signals and reloads."""

import asyncio
import contextlib
import logging
import signal
import socket
from collections.abc import Callable

from gpuwatchd.config.loader import Configuration
from gpuwatchd.daemon.http import HttpServer, Reply, hang_up, listening_socket
from gpuwatchd.daemon.log_output import LogOutput
from gpuwatchd.daemon.publisher import Publisher
from gpuwatchd.daemon.service import Service
from gpuwatchd.daemon.systemd import Notifier
from gpuwatchd.diagnosis.logs import Classifier
from gpuwatchd.model.errors import UsageError
from gpuwatchd.model.text import printable
from gpuwatchd.rounds.preflight import check_configuration, require_torch
from gpuwatchd.store.database import Store
from gpuwatchd.store.locks import daemon_lock
from gpuwatchd.store.status_socket import status_listener

logger = logging.getLogger(__name__)

_STATUS_SECONDS = 10
# So that the first scrape already lists the GPUs, unless a driver hangs.
_FIRST_LOOK_SECONDS = 2

Loader = Callable[[], Configuration]


def run_daemon(load: Loader) -> None:
    """Serve until SIGTERM or SIGINT. `load` is called again on each SIGHUP."""
    asyncio.run(_run(load, Notifier(), LogOutput()))


def _prepare(load: Loader) -> tuple[Configuration, Classifier]:
    configuration = load()
    classifier = check_configuration(configuration)
    require_torch(configuration)
    return configuration, classifier


async def _run(load: Loader, notifier: Notifier, log: LogOutput) -> None:
    signals: asyncio.Queue[int] = asyncio.Queue()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
    configuration, classifier = _prepare(load)
    log.use(configuration.settings.log_format)
    folder = configuration.state_dir
    with contextlib.ExitStack() as resources:
        listener = resources.enter_context(listening_socket(configuration.settings.listen))
        store = resources.enter_context(contextlib.closing(Store(folder, configuration.settings.history)))
        lock = daemon_lock(folder)
        if not lock.try_acquire():
            raise UsageError(
                f"another gpuwatchd is running with the state folder {folder}; stop it or pass --state-dir"
            )
        resources.callback(lock.release)
        daemon = _Daemon(configuration, classifier, store, notifier, log)
        status_socket = resources.enter_context(status_listener(folder))
        try:
            await daemon.start(listener, status_socket)
            notifier.ready()
            while await signals.get() == signal.SIGHUP:
                notifier.reloading()
                await daemon.reload(load)
                notifier.ready()
        finally:
            notifier.stopping()
            await daemon.stop()


class _Daemon:
    def __init__(
        self,
        configuration: Configuration,
        classifier: Classifier,
        store: Store,
        notifier: Notifier,
        log: LogOutput,
    ) -> None:
        self._log = log
        self._store = store
        self._publisher = publisher = Publisher(store, notifier)
        self._service = Service(configuration, store, classifier, publisher)
        self._http = HttpServer(
            {"/metrics": publisher.metrics, "/healthz": self._healthz, "/api/v1/status": publisher.status}
        )
        self._address = ""
        self._watchdog = asyncio.create_task(notifier.feed_watchdog(lambda: self._service.stalled))
        self._servers: dict[str, asyncio.AbstractServer] = {}

    async def start(self, listener: socket.socket, status_socket: socket.socket) -> None:
        self._publisher.publish(self._service.machine)
        self._service.start()
        await asyncio.to_thread(self._service.has_published.wait, _FIRST_LOOK_SECONDS)
        # Not start_unix_server, which from Python 3.13 looks up the short-lived path that it was bound by.
        self._servers["status"] = await asyncio.start_server(self._send_status, sock=status_socket)
        await self._listen(listener)

    async def reload(self, load: Loader) -> None:
        old = self._service.configuration
        try:
            new, classifier = await asyncio.to_thread(_prepare, load)
            if new.state_dir != old.state_dir:
                raise UsageError("state_dir cannot change in a reload; restart the daemon")
            if new.settings.listen != old.settings.listen:
                await self._move(new.settings.listen)
        except UsageError as error:
            self._publisher.reload_error = printable(str(error))
            logger.error("reload refused: %s", self._publisher.reload_error)
            await asyncio.to_thread(self._publisher.publish, self._service.machine)
            return
        await asyncio.to_thread(self._service.stop)
        self._publisher.reload_error = None
        self._log.use(new.settings.log_format)
        self._store.history = new.settings.history
        self._service = Service(new, self._store, classifier, self._publisher)
        self._service.start()
        logger.info("configuration reloaded")

    async def stop(self) -> None:
        logger.info("stopping")
        for server in self._servers.values():
            server.close()
        self._http.drop_all()
        await asyncio.to_thread(self._service.stop)

    async def _move(self, address: str) -> None:
        # Closed first, because the new address may overlap the old one.
        self._servers["http"].close()
        try:
            await self._listen(listening_socket(address))
        except UsageError:
            await self._listen(listening_socket(self._address))
            raise

    async def _listen(self, listener: socket.socket) -> None:
        self._servers["http"] = await asyncio.start_server(
            self._http.serve, sock=listener, backlog=socket.SOMAXCONN
        )
        host, port = listener.getsockname()[:2]
        self._address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        logger.info("serving http://%s/metrics", self._address)

    def _healthz(self) -> Reply:
        problem = self._service.problem()
        return Reply(503, f"{problem}\n".encode()) if problem else Reply(200, b"ok\n")

    async def _send_status(self, _: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            with contextlib.suppress(OSError, asyncio.TimeoutError):
                writer.write(self._publisher.status().body)
                writer.close()
                await asyncio.wait_for(writer.wait_closed(), _STATUS_SECONDS)
        finally:
            hang_up(writer)
