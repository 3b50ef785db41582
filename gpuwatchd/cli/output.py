"""Exit statuses and JSON."""

import sys

import msgspec

from gpuwatchd.model.findings import Health
from gpuwatchd.model.status import JSON_SCHEMA

# The exit statuses of a Nagios plugin.
OK, DEGRADED, FAILED, UNKNOWN = range(4)
EXIT_STATUS: dict[Health, int] = {"healthy": OK, "degraded": DEGRADED, "failed": FAILED, "unknown": UNKNOWN}


def print_json(**fields: object) -> None:
    document = msgspec.json.encode({"schema": JSON_SCHEMA, **fields}, enc_hook=str)
    sys.stdout.buffer.write(msgspec.json.format(document) + b"\n")
