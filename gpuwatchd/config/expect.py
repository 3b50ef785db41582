"""The [expect] table."""

import re
from typing import Annotated

from msgspec import Meta

from gpuwatchd.config.section import Section

# One accepted value, or any of several. A driver's branch may be typed as a number.
Accepted = str | int | tuple[str | int, ...] | None
CARD_FIELDS = ("model", "driver", "vbios")


class ExpectSettings(Section, frozen=True, kw_only=True):
    """The [expect] table: what this machine should have. What is left out is not checked."""

    gpus: Annotated[int, Meta(ge=0, le=1024)] | None = None
    model: Accepted = None
    driver: Accepted = None
    vbios: Accepted = None
    # The fewest InfiniBand or RoCE ports that should be up.
    fabric_ports: Annotated[int, Meta(ge=0, le=1024)] | None = None

    def __post_init__(self) -> None:
        for field in CARD_FIELDS:
            values = self.accepted(field)
            if getattr(self, field) is not None and not (values and all(map(words_of, values))):
                raise ValueError(
                    f"{field} has an empty value, which nothing matches; fill it in or remove it"
                )

    def accepted(self, field: str) -> list[str]:
        value = getattr(self, field)
        return [] if value is None else list(map(str, value if isinstance(value, tuple) else [value]))


def words_of(text: str) -> list[str]:
    """The words and numbers of a name or version, without regard to case or punctuation."""
    return re.findall(r"[^\W_]+", text.casefold())
