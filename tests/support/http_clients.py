"""Certificates and tokens for the daemon's clients."""

import ssl

import trustme

TOKEN = "3f9a1c5e7b2d4f6081a3c5e7"
BEARER = {"Authorization": f"Bearer {TOKEN}"}
TIMEOUT_SECONDS = 60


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


def read_to_end(client):
    return b"".join(iter(lambda: client.recv(1 << 16), b""))
