"""Silent, stuck, slow and oversized clients, beside a scrape."""

import contextlib
import resource
import socket
import ssl
import struct

import psutil
import pytest

from tests.support.http_clients import read_to_end
from tests.support.lab import ask, eventually

CROWD = 500
SCRAPE = b"GET /metrics HTTP/1.1\r\nHost: x\r\nConnection: close\r\n\r\n"
LARGE = b"GET /api/v1/status HTTP/1.1\r\nHost: x\r\n\r\n"


@contextlib.contextmanager
def descriptor_limit(limit):
    """For the processes that are started meanwhile."""
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)


def client_hello(tls):
    outgoing = ssl.MemoryBIO()
    with contextlib.suppress(ssl.SSLWantReadError):
        tls.wrap_bio(ssl.MemoryBIO(), outgoing, server_hostname="127.0.0.1").do_handshake()
    return outgoing.read()


def secured(client, tls):
    return tls.wrap_socket(client, server_hostname="127.0.0.1") if tls else client


def assert_whole_scrape(client):
    head, _, body = read_to_end(client).partition(b"\r\n\r\n")
    assert head.startswith(b"HTTP/1.1 200")
    assert f"Content-Length: {len(body)}\r".encode() in head


@pytest.mark.parametrize("limit", [96, 1024])
@pytest.mark.parametrize("scheme", ["http", "https"])
def test_no_crowd_costs_a_scrape_its_answer_or_its_connection(resting_lab, authority, scheme, limit):
    tls = authority.client() if scheme == "https" else None
    resting_lab.configure("serving", **(authority.issue() if tls else {}))
    with descriptor_limit(limit):
        daemon = resting_lab.daemon()
    process = psutil.Process(daemon.process.pid)
    prometheus = daemon.connect(tls)
    assert ask(prometheus, "/metrics")[0] == 200
    kept, memory = prometheus.sock, process.memory_info().rss

    hello = client_hello(tls) if tls else b"GET /" + b"a" * 16_000
    for opening in (b"", hello[:20], hello):
        # A scrape from another host that has only connected, and one from the crowd's that has begun.
        distant = socket.create_connection(daemon.address, 60, source_address=("127.0.0.2", 0))
        begun = secured(daemon.raw(), tls)
        begun.sendall(SCRAPE[:10])
        with distant, begun, contextlib.ExitStack() as crowd:
            for _ in range(CROWD):
                crowd.enter_context(daemon.raw(opening))
            assert daemon.ask("/metrics", tls)[0] == 200
            assert (ask(prometheus, "/metrics")[0], prometheus.sock) == (200, kept)
            assert process.num_fds() < min(limit * 0.6, 350)
            assert process.memory_info().rss - memory < 16 << 20
            with secured(distant, tls) as late:
                late.sendall(SCRAPE)
                assert_whole_scrape(late)
            if not opening:
                begun.sendall(SCRAPE[10:])
                assert_whole_scrape(begun)
    prometheus.close()
    eventually(lambda: process.num_fds() < 25, "the connections to close")
    assert daemon.stop() == 0


def test_clients_that_never_read_share_one_answer_and_hold_up_no_one(resting_lab, monkeypatch):
    lab = resting_lab
    monkeypatch.chdir(lab.folder / "state")
    lab.settings["silence"] = [{"cause": "crashed", "reason": "x" * 900_000}]
    lab.configure("telemetry", interval="1h")
    daemon = lab.daemon()
    process = psutil.Process(daemon.process.pid)
    assert len(daemon.ask("/api/v1/status")[1]) > 900_000
    memory = process.memory_info().rss
    with contextlib.ExitStack() as crowd:
        for _ in range(150):
            crowd.enter_context(daemon.raw(LARGE * 20))
            local = crowd.enter_context(socket.socket(socket.AF_UNIX))
            local.connect("status.sock")
        assert daemon.ask("/metrics")[0] == 200
        assert len(lab.json("status")["silences"][0]["reason"]) == 900_000
        assert process.memory_info().rss - memory < 16 << 20
        assert process.num_fds() < 150
        assert daemon.stop() == 0


def test_odd_requests(resting_lab):
    daemon = resting_lab.daemon()
    healthz = b"GET /healthz HTTP/1.1\r\nHost: x\r\n"
    for request, statuses in [
        (b"GET /healthz HTTP/1.0\r\n\r\n", [b"200"]),
        (healthz + b"\r\n" + healthz + b"\r\n" + SCRAPE, [b"200"] * 3),
        (healthz + b"Content-Length: 1000000000\r\n\r\n" + SCRAPE, [b"200"]),
        (healthz + b"Transfer-Encoding: chunked\r\n\r\n" + SCRAPE, [b"200"]),
        (b"HEAD /metrics HTTP/1.1\r\nHost: x\r\n\r\n" + SCRAPE, [b"200"] * 2),
        (b"DELETE /metrics HTTP/1.0\r\n\r\n", [b"405"]),
        (b"GET /healthz HTTP/1.1\r\nHost: a:" + b"9" * 5000 + b"\r\n\r\n", [b"400"]),
        (healthz + b"Expect: 100-continue\r\n\r\n", [b"200"]),
        (b"hello\r\n\r\n", [b"400"]),
        (b"GET /healthz HTTP/1.1\r\n\r\n", [b"400"]),
        (b"GET /../etc/passwd HTTP/1.0\r\n\r\n", [b"404"]),
        (client_hello(ssl.create_default_context()), [b"400"]),
    ]:
        with daemon.raw(request) as client:
            lines = read_to_end(client).splitlines()
        assert [line.split()[1] for line in lines if line.startswith(b"HTTP/1.1 ")] == statuses, request


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_clients_that_break_off_leave_no_connection_and_little_in_the_log(resting_lab, authority, scheme):
    tls = authority.client() if scheme == "https" else None
    resting_lab.configure("serving", **(authority.issue() if tls else {}))
    daemon = resting_lab.daemon()
    process, logged = psutil.Process(daemon.process.pid), len(daemon.log.splitlines())
    many_names = b"GET /metrics?" + b"a=&" * 5000 + b" HTTP/1.0\r\n\r\n"
    openings = (
        b"",
        b"\x16" * 99,
        client_hello(authority.client()),
        SCRAPE,
        LARGE * 2000,
        many_names,
        b"G" * 99_000,
    )
    for opening in openings * 20:
        for resets in (False, True):
            with contextlib.suppress(ConnectionError), daemon.raw() as client:
                client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", resets, 0))
                client.sendall(opening)
    assert daemon.ask("/metrics", tls)[0] == 200
    eventually(lambda: process.num_fds() < 25, "the connections to close")
    assert len(daemon.log.splitlines()) - logged < 5, daemon.log
    assert daemon.stop() == 0


def test_a_client_that_has_closed_its_sending_side_gets_a_whole_answer(resting_lab):
    resting_lab.settings["silence"] = [{"cause": "crashed", "reason": "x" * 900_000}]
    daemon = resting_lab.daemon()
    with socket.socket() as client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        client.connect(daemon.address)
        client.sendall(SCRAPE.replace(b"/metrics", b"/api/v1/status"))
        client.shutdown(socket.SHUT_WR)
        assert_whole_scrape(client)


def test_it_answers_again_after_running_out_of_descriptors(resting_lab):
    daemon = resting_lab.daemon()
    process = psutil.Process(daemon.process.pid)
    limits = process.rlimit(resource.RLIMIT_NOFILE)
    process.rlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    with daemon.raw(SCRAPE) as client:
        client.settimeout(0.5)
        with pytest.raises(TimeoutError):
            client.recv(1)
        process.rlimit(resource.RLIMIT_NOFILE, limits)
        client.settimeout(60)
        assert_whole_scrape(client)
    # Its other threads were short of descriptors too, and may have logged that.
    resting_lab._daemons.remove(daemon)
    daemon.process.terminate()
    assert daemon.process.wait(60) == 0


@pytest.mark.slow
def test_a_client_that_stalls_is_dropped_but_a_scraper_may_rest(resting_lab):
    daemon = resting_lab.daemon()
    prometheus = daemon.connect()
    ask(prometheus, "/metrics")
    with daemon.raw() as silent, daemon.raw(b"GET /") as stuck:
        assert (silent.recv(1), stuck.recv(1)) == (b"", b"")
    assert ask(prometheus, "/metrics")[0] == 200
