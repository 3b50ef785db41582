"""The small pieces that the page's sections share."""

from gpuwatchd.daemon.page.markup import Content, Markup, tag

_LONGEST_UNBROKEN = 30


def badge(word: str) -> Markup:
    """A verdict or a severity, in its colour."""
    return tag("b", word, style=f"badge {word}")


def name(text: str | None) -> Markup | None:
    """An address or a cause, as one would type it."""
    return tag("code", text, style="whole" if len(text) <= _LONGEST_UNBROKEN else "") if text else None


def prose(text: str) -> Content:
    """Our own advice puts commands between backticks."""
    parts = text.split("`")
    if len(parts) % 2 == 0:
        return text
    return [tag("code", part) if number % 2 else part for number, part in enumerate(parts)]
