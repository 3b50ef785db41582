"""Who may read over HTTP: TLS, client certificates and the token."""

import base64
import binascii
import codecs
import hmac
import os
import re
import ssl
import stat
from dataclasses import dataclass, field
from typing import Any, NoReturn

from gpuwatchd.config.serving import ServingSettings
from gpuwatchd.model.errors import UsageError

_MAX_FILE_BYTES = 1 << 20
_MAX_TOKEN_CHARACTERS = 4096


@dataclass(frozen=True)
class Access:
    """The rules for HTTP clients: a TLS context, allowed client names and a token, each optional."""

    tls: ssl.SSLContext | None = None
    client_names: frozenset[str] = frozenset()
    token: bytes | None = field(default=None, repr=False)

    def accepts_certificate(self, verified: dict[str, Any] | None) -> bool:
        if self.tls is None or not self.tls.verify_mode:
            return True
        if not verified:
            return False
        subject = [value for part in verified["subject"] for key, value in part if key == "commonName"]
        names = [value for _, value in verified.get("subjectAltName", ())] or subject
        return not self.client_names or any(str(name).lower() in self.client_names for name in names)

    def accepts_authorization(self, header: bytes) -> bool:
        if self.token is None:
            return True
        scheme, _, credentials = header.partition(b" ")
        # A browser cannot be told to send a bearer token, but it asks for a password.
        if scheme.lower() == b"basic":
            try:
                credentials = base64.b64decode(credentials).partition(b":")[2]
            except binascii.Error:
                return False
        elif scheme.lower() != b"bearer":
            return False
        return hmac.compare_digest(credentials.strip(), self.token)


def load_access(settings: ServingSettings) -> Access:
    """Read every file afresh. No error quotes a file's contents."""
    return Access(
        tls=_tls_context(settings) if settings.certificate_file else None,
        client_names=frozenset(name.strip().lower() for name in settings.client_names),
        token=_token(settings.token_file) if settings.token_file else None,
    )


def _read(setting: str, path: str) -> bytes:
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise UsageError(f"serving.{setting} {path} is not a file; name one")
        with open(path, "rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise UsageError(
            f"cannot read serving.{setting} {path}: {error.strerror}; "
            "name a file that the daemon's user can read"
        ) from None
    if len(data) > _MAX_FILE_BYTES:
        raise UsageError(
            f"serving.{setting} {path} is over the limit of 1 MiB; check that it is the right file"
        )
    return data


def _token(path: str) -> bytes:
    token = _read("token_file", path).removeprefix(codecs.BOM_UTF8).strip()
    if not token:
        raise UsageError(f"serving.token_file {path} is empty; fill it, as with `openssl rand -hex 32`")
    if len(token) > _MAX_TOKEN_CHARACTERS or not re.fullmatch(rb"[!-~]+", token):
        raise UsageError(
            f"serving.token_file {path} is not one word of at most {_MAX_TOKEN_CHARACTERS} ASCII characters; "
            "leave only the token in it, saved as plain text"
        )
    return token


def _tls_context(settings: ServingSettings) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    context.options |= ssl.OP_NO_RENEGOTIATION
    _load_identity(context, settings.certificate_file, settings.key_file)
    if settings.client_ca_file:
        _load_certificates(context, "client_ca_file", settings.client_ca_file)
        # Each request is checked for a certificate instead, because /healthz must answer a kubelet, which has
        # none.
        context.verify_mode = ssl.CERT_OPTIONAL
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    return context


def _load_certificates(context: ssl.SSLContext, setting: str, path: str) -> None:
    if b"CERTIFICATE-----" not in _read(setting, path):
        raise UsageError(
            f"serving.{setting} {path} holds no PEM certificate; name a file with a BEGIN CERTIFICATE line"
        )
    try:
        context.load_verify_locations(path)
    except OSError:
        raise UsageError(f"serving.{setting} {path} holds a damaged certificate; copy it again") from None


def _load_identity(context: ssl.SSLContext, certificate: str, key: str) -> None:
    # Tried alone first, because OpenSSL's error does not say which of the two files is at fault.
    _load_certificates(ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), "certificate_file", certificate)
    setting, key = ("key_file", key) if key else ("certificate_file", certificate)
    if b"PRIVATE KEY-----" not in _read(setting, key):
        raise UsageError(
            f"serving.{setting} {key} holds no PEM private key; set key_file to the file that does"
        )

    def refuse_to_prompt() -> NoReturn:
        raise UsageError(f"the key in {key} is encrypted; decrypt it with `openssl pkey -in OLD -out NEW`")

    try:
        context.load_cert_chain(certificate, key, refuse_to_prompt)
    except OSError as error:
        reason = getattr(error, "reason", None) or ""
        if "MISMATCH" in reason or reason == "NO_CERTIFICATE_ASSIGNED":
            raise UsageError(
                f"the key in {key} does not belong to the first certificate in {certificate}; "
                "name a matching pair"
            ) from None
        if "TOO_" in reason:
            weakness = reason.lower().replace("_", " ")
            raise UsageError(f"{certificate} is too weak for OpenSSL ({weakness}); issue a new one") from None
        raise UsageError(f"serving.{setting} {key} holds a damaged key; copy it again") from None
