"""Answering `/metrics` in the format and the encoding that the scraper asks for."""

import gzip
from collections.abc import Collection, Sequence
from typing import NamedTuple

from prometheus_client.exposition import choose_encoder, gzip_accepted

from gpuwatchd.export.metrics.families import Family, exposition
from gpuwatchd.export.web.messages import Reply, Request

_TEXT = "text/plain; version=0.0.4; charset=utf-8"
_OPENMETRICS = "application/openmetrics-text; version=1.0.0; charset=utf-8"
# A body is compressed anew after every sample, and this repetitive text gains little from more effort.
_GZIP_LEVEL = 1


class Format(NamedTuple):
    """The format and the compression that a scraper asks for."""

    openmetrics: bool = False
    gzip: bool = False

    @classmethod
    def of(cls, request: Request) -> "Format":
        _, content_type = choose_encoder(request.headers.get("Accept", ""))
        return cls(
            openmetrics=content_type.startswith("application/openmetrics-text"),
            gzip=gzip_accepted(request.headers.get("Accept-Encoding", "")),
        )


class Scrapes:
    """The replies for one state. Those in `formats` are made at once, and others when first asked for."""

    def __init__(self, families: Sequence[Family], formats: Collection[Format]) -> None:
        self._families = families
        self._replies = {each: _reply(families, each) for each in formats}

    def reply(self, wanted: Format, names: Collection[str] = ()) -> Reply:
        """The reply in the `wanted` format. With `names`, it has only those metrics."""
        if names:
            return _reply([each for each in self._families if each.name in names], wanted)
        if wanted not in self._replies:
            self._replies[wanted] = _reply(self._families, wanted)
        return self._replies[wanted]


def _reply(families: Sequence[Family], wanted: Format) -> Reply:
    body = exposition(families, openmetrics=wanted.openmetrics)
    content_type = _OPENMETRICS if wanted.openmetrics else _TEXT
    if wanted.gzip:
        return Reply(200, gzip.compress(body, _GZIP_LEVEL), content_type, (("Content-Encoding", "gzip"),))
    return Reply(200, body, content_type)
