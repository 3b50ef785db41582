"""Certificates, a daemon under any serving settings, and clients for it."""

import http.client
import re
import socket
import ssl

import trustme

from tests.lab import Daemon, eventually

TOKEN = "3f9a1c5e7b2d4f6081a3c5e7"
BEARER = {"Authorization": f"Bearer {TOKEN}"}
PATIENCE_SECONDS = 60


class Authority:
    def __init__(self, folder, name="ca"):
        self._ca = trustme.CA()
        self.folder = folder
        self.file = folder / f"{name}.pem"
        self._ca.cert_pem.write_to_path(self.file)

    def issue(self, name="server", host="127.0.0.1"):
        """Write a certificate and its key, and return the settings that name it."""
        leaf = self._ca.issue_cert(host)
        certificate, key = self.folder / f"{name}.crt", self.folder / f"{name}.key"
        leaf.cert_chain_pems[0].write_to_path(certificate)
        leaf.private_key_pem.write_to_path(key)
        return {"certificate_file": str(certificate), "key_file": str(key)}

    def client(self, name=None, issuer=None, **options):
        """A context that trusts this authority and, with a name, shows a certificate."""
        context = ssl.create_default_context(cafile=self.file)
        if name:
            (issuer or self)._ca.issue_cert(name, **options).configure_cert(context)
        return context


class Served(Daemon):
    """Also over TLS, or on no port."""

    @property
    def address(self):
        host, port = re.findall(r"serving https?://(\S+):(\d+)/metrics", self.log)[-1]
        return host, int(port)

    def wait_until_serving(self):
        eventually(lambda: "serving " in self.log or self.process.poll() is not None, "the daemon to start")
        assert self.process.poll() is None, self.log
        return self

    def connect(self, tls=None, source="127.0.0.1"):
        options = {"timeout": PATIENCE_SECONDS, "source_address": (source, 0)}
        if tls:
            return http.client.HTTPSConnection(*self.address, context=tls, **options)
        return http.client.HTTPConnection(*self.address, **options)

    def ask(self, path, tls=None, headers=None):
        client = self.connect(tls)
        try:
            return ask(client, path, headers)
        finally:
            client.close()

    def raw(self, data=b""):
        client = socket.create_connection(self.address, PATIENCE_SECONDS)
        client.sendall(data)
        return client


def serve(lab, *words):
    lab._daemons.append(Served(lab, words))
    return lab._daemons[-1].wait_until_serving()


def ask(client, path, headers=None):
    client.request("GET", path, headers=headers or {})
    response = client.getresponse()
    return response.status, response.read().decode()


def read_to_end(client):
    return b"".join(iter(lambda: client.recv(1 << 16), b""))
