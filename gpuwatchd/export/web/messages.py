"""What a route is given, and what it returns."""

from typing import NamedTuple, TypeAlias

from tornado.httputil import HTTPServerRequest

Request: TypeAlias = HTTPServerRequest


class Reply(NamedTuple):
    """A whole HTTP response."""

    status: int
    body: bytes
    content_type: str = "text/plain; charset=utf-8"
    headers: tuple[tuple[str, str], ...] = ()
