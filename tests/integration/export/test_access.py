"""TLS, client certificates and the token."""

import base64
import re
import ssl
from datetime import datetime
from pathlib import Path

import pytest
import trustme
from cryptography.hazmat.primitives import serialization

from gpuwatchd.config.serving import ServingSettings
from gpuwatchd.export.web.access import load_access
from gpuwatchd.model.errors import UsageError
from tests.support.http_clients import BEARER, TOKEN, Authority, read_to_end
from tests.support.lab import ask, eventually

GUARDED = ("/", "/metrics", "/api/v1/status", "/nope")


def basic(password):
    return {"Authorization": "Basic " + base64.b64encode(f"anyone:{password}".encode()).decode()}


def test_the_token_guards_all_but_healthz_and_is_never_printed(resting_lab):
    lab = resting_lab
    (lab.folder / "token").write_text(f"\ufeff {TOKEN}\r\n")
    lab.configure("serving", token_file="token")
    daemon = lab.daemon()
    assert [daemon.ask(path)[0] for path in GUARDED] == [401] * 4
    assert daemon.ask("/healthz") == (200, "ok\n")
    wrong = ("", "Bearer", TOKEN, f"Bearer {TOKEN[:-1]}", f"Bearer {TOKEN}0", f"Digest {TOKEN}", "Basic é=")
    for header in (*wrong, basic("x")["Authorization"]):
        assert daemon.ask("/metrics", headers={"Authorization": header})[0] == 401, header
    for headers in (BEARER, {"authorization": f"bearer  {TOKEN}"}, basic(TOKEN)):
        assert daemon.ask("/metrics", headers=headers)[0] == 200
    # One good request vouches for no later one on its connection.
    client = daemon.connect()
    assert (ask(client, "/metrics", BEARER)[0], ask(client, "/metrics")[0]) == (200, 401)
    assert daemon.log.count("turned away") == 1
    answers = [daemon.ask(path, headers=BEARER)[1] for path in GUARDED]
    printed = [lab.run("config").stdout, lab.run("status", "--json").stdout, daemon.log, *answers]
    assert all(text and TOKEN[:-1] not in text for text in printed)


def test_client_certificates_guard_all_but_healthz(resting_lab, authority):
    resting_lab.configure(
        "serving", **authority.issue(), client_ca_file=str(authority.file), client_names=[" Prom.Example "]
    )
    daemon = resting_lab.daemon()
    assert "gpuwatchd_build_info" in daemon.ask("/metrics", authority.client("prom.example"))[1]
    assert [daemon.ask(path, authority.client())[0] for path in GUARDED] == [403] * 4
    assert daemon.ask("/healthz", authority.client()) == (200, "ok\n")
    assert daemon.ask("/metrics", authority.client("laptop.example", common_name="prom.example")) == (
        403,
        "the client certificate has none of the allowed names\n",
    )
    foreign = authority.client("prom.example", Authority(authority.folder, "other"))
    expired = authority.client("prom.example", not_after=datetime(2020, 1, 1))
    for client in (foreign, expired):
        with pytest.raises((ssl.SSLError, ConnectionError)):
            daemon.ask("/metrics", client)
    with daemon.raw(b"GET /metrics HTTP/1.1\r\nHost: x\r\n\r\n") as plain:
        assert read_to_end(plain).endswith(b"this port speaks TLS; use https://\n")


def test_an_oversized_request_is_refused_over_tls_too(resting_lab, authority):
    resting_lab.configure("serving", **authority.issue())
    assert resting_lab.daemon().ask("/" + "a" * 17_000, authority.client())[0] == 431


def test_a_tls_connection_ends_with_close_notify(resting_lab, authority):
    resting_lab.configure("serving", **authority.issue())
    raw = resting_lab.daemon().raw()
    with authority.client().wrap_socket(
        raw, server_hostname="127.0.0.1", suppress_ragged_eofs=False
    ) as client:
        client.sendall(b"GET /healthz HTTP/1.0\r\n\r\n")
        assert read_to_end(client).endswith(b"ok\n")


def test_a_failed_handshake_is_logged_with_its_reason(resting_lab, authority):
    resting_lab.configure("serving", **authority.issue(), client_ca_file=str(authority.file))
    daemon = resting_lab.daemon()
    with pytest.raises((ssl.SSLError, ConnectionError)):
        daemon.ask("/metrics", authority.client("prom.example", not_after=datetime(2020, 1, 1)))
    eventually(lambda: "the TLS handshake failed: certificate has expired" in daemon.log, "the refusal")


def test_a_reload_rereads_certificates_and_token_and_a_bad_one_keeps_the_old(resting_lab, authority):
    lab, token = resting_lab, resting_lab.folder / "token"
    token.write_text(TOKEN)
    files = authority.issue()
    lab.configure("serving", **files, token_file="token", client_ca_file=str(authority.file))
    daemon = lab.daemon()
    old_client = authority.client("prom.example")
    kept = daemon.connect(old_client)
    assert ask(kept, "/metrics", BEARER)[0] == 200

    Path(files["key_file"]).write_bytes(Path(authority.issue("stray")["key_file"]).read_bytes())
    token.write_text("renewed")
    daemon.reload()
    assert "gpuwatchd_config_reload_success 0" in daemon.ask("/metrics", old_client, BEARER)[1]
    assert "does not belong to" in lab.json("status")["notes"][-1]

    renewed = Authority(lab.folder)
    renewed.issue()
    daemon.reload()
    new_client = renewed.client("prom.example")
    assert daemon.ask("/metrics", new_client, {"Authorization": "Bearer renewed"})[0] == 200
    assert daemon.ask("/metrics", new_client, BEARER)[0] == 401
    with pytest.raises(ssl.SSLCertVerificationError):
        daemon.ask("/metrics", old_client)
    assert kept.sock.recv(1) == b""

    lab.settings["serving"] = {}
    daemon.reload()
    assert daemon.ask("/metrics")[0] == 200


def test_key_and_certificate_may_share_a_file_with_windows_line_ends(authority, tmp_path):
    both = b"".join(Path(path).read_bytes() for path in authority.issue().values())
    (tmp_path / "both.pem").write_bytes(both.replace(b"\n", b"\r\n"))
    assert load_access(ServingSettings(certificate_file=str(tmp_path / "both.pem"))).tls


def encrypted(key):
    return serialization.load_pem_private_key(key, None).private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.PKCS8,
        serialization.BestAvailableEncryption(b"passphrase"),
    )


def damaged(pem):
    lines = pem.splitlines(keepends=True)
    return b"".join(lines[:1] + lines[2:])


def other_key(kind):
    return lambda _: trustme.CA(key_type=kind).private_key_pem.bytes()


@pytest.mark.parametrize(
    ("setting", "spoil", "message"),
    [
        ("key_file", encrypted, "is encrypted"),
        ("key_file", other_key(trustme.KeyType.ECDSA), "does not belong to"),
        ("key_file", other_key(trustme.KeyType.RSA), "does not belong to"),
        ("key_file", damaged, "damaged key"),
        ("key_file", lambda _: b"", "no PEM private key"),
        ("key_file", None, "cannot read serving.key_file"),
        ("certificate_file", damaged, "damaged certificate"),
        ("certificate_file", lambda pem: ssl.PEM_cert_to_DER_cert(pem.decode()), "no PEM certificate"),
        ("client_ca_file", damaged, "damaged certificate"),
        ("client_ca_file", None, "cannot read serving.client_ca_file"),
        ("token_file", lambda _: b" \n", "is empty"),
        ("token_file", lambda token: b"Bearer " + token, "not one word"),
        ("token_file", lambda token: token.decode().encode("utf-16"), "saved as plain text"),
        ("token_file", lambda token: token * 50_000, "limit of 1 MiB"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(authority, tmp_path, setting, spoil, message):
    (tmp_path / "token").write_text(TOKEN)
    files = authority.issue() | {"client_ca_file": str(authority.file), "token_file": str(tmp_path / "token")}
    path = Path(files[setting])
    if spoil:
        path.write_bytes(spoil(path.read_bytes()))
    else:
        path.unlink()
    with pytest.raises(UsageError, match=re.escape(message)) as refusal:
        load_access(ServingSettings(**files))
    assert str(path) in str(refusal.value)
    assert TOKEN not in str(refusal.value)


@pytest.mark.parametrize("command", ["run", "config"])
def test_a_command_refuses_a_folder_for_a_token(lab, command):
    lab.configure("serving", token_file="root")
    done = lab.run(command)
    assert (done.returncode, done.stderr) == (
        3,
        f"gpuwatchd: serving.token_file {lab.folder}/root is not a file; name one\n",
    )
