"""Builds HTML safely. Every string is escaped, except for the markup that `tag` itself has returned."""

from collections.abc import Iterable
from html import escape

from lockfuzz.data.words import printable


class Markup(str):
    """Marks a string as finished HTML, which must not be escaped again."""


Content = str | int | None | Iterable["Content"]


def tag(name: str, *content: Content, **attributes: str | int | None) -> Markup:
    """Returns an HTML element. `name` may end in CSS classes, as in `td.bug`. In an attribute's name, `_` means `-`."""
    element, *classes = name.split(".")
    attributes["class"] = " ".join(filter(None, classes)) or None
    listed = "".join(
        f' {key.replace("_", "-")}="{_text(value)}"' for key, value in attributes.items() if value is not None
    )
    return Markup(f"<{element}{listed}>{_joined(content)}</{element}>")


def definitions(terms: dict[str, str]) -> Markup:
    """Returns a definition list of the terms that have a value."""
    return tag("dl", ([tag("dt", term), tag("dd", value)] for term, value in terms.items() if value))


def preformatted(text: str) -> Markup:
    """Returns a block of text that keeps its line breaks and its columns."""
    return tag("pre.lines", Markup("\n".join(map(_text, text.split("\n")))))


def _text(value: str | int) -> str:
    return escape(printable(str(value)))


def _joined(content: Content) -> str:
    if content is None or isinstance(content, Markup):
        return content or ""
    return _text(content) if isinstance(content, str | int) else "".join(map(_joined, content))
