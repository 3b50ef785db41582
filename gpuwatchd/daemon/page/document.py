"""The page around its sections: no script, and nothing to fetch."""

import base64
import functools
import hashlib
from collections.abc import Sequence
from pathlib import Path

from gpuwatchd.daemon.http_messages import Reply
from gpuwatchd.daemon.page.markup import Markup, tag
from gpuwatchd.daemon.page.sections import sections
from gpuwatchd.model.records import Event, ProbeRecord
from gpuwatchd.model.status import Status

_REFRESH_SECONDS = 15
_HEAD = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    f'<meta http-equiv="refresh" content="{_REFRESH_SECONDS}"><link rel="icon" href="data:,">'
)
# Relative, so that they work behind a proxy that adds a prefix.
_LINKS = Markup('<a href="metrics">metrics</a> · <a href="api/v1/status">JSON</a>')
# Read at import, because an upgrade may replace the package under a running daemon.
_STYLE = Path(__file__).with_name("style.css").read_text(encoding="utf-8")


def status_page(
    status: Status, records: Sequence[ProbeRecord], events: Sequence[Event], problem: str | None
) -> Reply:
    """`problem` is what is wrong with the daemon itself."""
    title = f"{'daemon trouble' if problem else status.health}: {status.host} · gpuwatchd"
    head = tag("head", _HEAD, tag("title", title), tag("style", Markup(_STYLE)))
    footer = tag("footer", f"gpuwatchd {status.version} · refreshes every {_REFRESH_SECONDS} s · ", _LINKS)
    body = tag("body", tag("main", sections(status, records, events, problem)), footer)
    page = f'<!doctype html><html lang="en">{head.source}{body.source}</html>\n'
    headers = (("Content-Security-Policy", _policy()), ("Referrer-Policy", "no-referrer"))
    return Reply(200, page.encode(), "text/html; charset=utf-8", headers)


@functools.cache
def _policy() -> str:
    digest = base64.b64encode(hashlib.sha256(_STYLE.encode()).digest()).decode()
    return (
        f"default-src 'none'; style-src 'sha256-{digest}'; img-src data:; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    )
