"""Imported first, this keeps OpenSSL's 5 MiB out of a daemon until it is asked to serve TLS.

asyncio, hashlib and hmac load it if they can, and are written to do without. The daemon uses none of
asyncio's transports, and hashes only short texts, for which Python's own code is enough.
"""

import importlib
import importlib.util
import sys

# Each algorithm that hashlib insists on, under the names that its module has had.
_OWN_HASHES = (("_md5",), ("_sha1",), ("_sha2", "_sha256"), ("_sha2", "_sha512"), ("_sha3",), ("_blake2",))


def _import_without(hidden: str, *modules: str) -> None:
    if hidden in sys.modules:
        return
    sys.modules[hidden] = None  # type: ignore[assignment]  # makes its import fail
    try:
        for name in modules:
            importlib.import_module(name)
    finally:
        del sys.modules[hidden]


_import_without("ssl", "asyncio")
# A Python built for FIPS, as Red Hat's is, has only OpenSSL's.
if all(any(map(importlib.util.find_spec, names)) for names in _OWN_HASHES):
    _import_without("_hashlib", "hashlib", "hmac")
