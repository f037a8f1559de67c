"""Builds HTML in which text is always text: only what `tag` made is left unescaped."""

from collections.abc import Iterable
from html import escape

from lockfuzz.data.words import printable


class Markup(str):
    pass


Content = str | int | None | Iterable["Content"]


def tag(name: str, *content: Content, **attributes: str | int | None) -> Markup:
    """`name` may end in classes, as in `td.bug`. In an attribute's name, `_` stands for `-`."""
    element, *classes = name.split(".")
    attributes["class"] = " ".join(filter(None, classes)) or None
    listed = "".join(
        f' {key.replace("_", "-")}="{_text(value)}"' for key, value in attributes.items() if value is not None
    )
    return Markup(f"<{element}{listed}>{_joined(content)}</{element}>")


def _text(value: str | int) -> str:
    return escape(printable(str(value)))


def _joined(content: Content) -> str:
    if content is None or isinstance(content, Markup):
        return content or ""
    return _text(content) if isinstance(content, str | int) else "".join(map(_joined, content))
