"""Keeps the values of environment variables out of the files that lockfuzz stores.

No list of names can tell which variable is a secret. So every value that the workers get is treated as a secret, unless
the value is very short, is a path on this machine, or belongs to one of a few variables that every shell has.
"""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from urllib.parse import quote, unquote

MASK = "***"
# The minimum lengths of a secret from --env, and of one from the shell. Masking shorter ones would garble plain words.
_SHORTEST_GIVEN, _SHORTEST_INHERITED = 4, 8
# An inherited variable with such a name is masked as strictly as one from --env.
_SOUNDS_SECRET = re.compile(r"(?i)pass|pwd|secret|token|key|auth|cred")
_OF_EVERY_SHELL = re.compile(r"USER|LOGNAME|HOSTNAME|LANG(UAGE)?|LC_\w+|(COLOR)?TERM|TZ|PYTEST_\w+")
_PASSWORD = re.compile(r"://[^/:@\s]*:([^/@\s]+)@|(?i:password)=([^\s&'\"]+)")
_LOOKS_RANDOM = re.compile(r"\d|[a-z][A-Z]")
_PATH_TEMPLATE = re.compile(r"([\w+]+:/*)?\{path\}([./][\w./-]*)?")


class Secrets:
    def __init__(self, settings: Iterable[str] = (), inherited: Mapping[str, str] = os.environ) -> None:
        """`settings` are the NAME=VALUE pairs that the user gave for the workers' environment."""
        values = [(value, _SHORTEST_GIVEN) for _, _, value in (each.partition("=") for each in settings)]
        for name, value in inherited.items():
            if not _OF_EVERY_SHELL.fullmatch(name):
                values.append((value, _SHORTEST_GIVEN if _SOUNDS_SECRET.search(name) else _SHORTEST_INHERITED))
        texts = {text for value, shortest in values for text in _spellings(value, shortest)}
        self._longest_first = sorted(texts, key=lambda text: (-len(text), text))

    def mask(self, text: str) -> str:
        """A short secret is masked only as a whole word, and a password in a URL or after `password=` always."""
        for secret in self._longest_first:
            if secret in text and len(secret) >= _SHORTEST_INHERITED:
                text = text.replace(secret, MASK)
            elif secret in text:
                text = re.sub(rf"(?<![^\W_]){re.escape(secret)}(?![^\W_])", MASK, text)
        return _PASSWORD.sub(lambda found: found[0].replace(found[1] or found[2], MASK), text)


def without_value(setting: str) -> str:
    """Masks the value of a NAME=VALUE setting, unless the value is a path template such as `sqlite:///{path}`."""
    name, _, value = setting.partition("=")
    return setting if _PATH_TEMPLATE.fullmatch(value) else f"{name}={MASK}"


def _spellings(value: str, shortest: int) -> Iterator[str]:
    """A message may quote the value whole or in part, and may escape it for Python, for JSON or for a URL."""
    if _PATH_TEMPLATE.fullmatch(value) or all(map(_is_a_path, value.split(":"))):
        return
    words = re.split(r"[\s:/@?&=;,'\"]+", value)
    parts = [value] if len(value) >= shortest else []
    long_words = [word for word in words if len(word) >= _SHORTEST_INHERITED]
    parts += [word for word in long_words if shortest == _SHORTEST_GIVEN or _LOOKS_RANDOM.search(word)]
    parts += [found[1] or found[2] for found in _PASSWORD.finditer(value)]
    for part in parts:
        in_python = repr(part)[1:-1], repr(os.fsencode(part))[2:-1], json.dumps(part)[1:-1]
        in_a_url = quote(os.fsencode(part), safe=""), unquote(part)
        yield from (each for each in (part, *in_python, *in_a_url) if len(each) >= _SHORTEST_GIVEN)


def _is_a_path(text: str) -> bool:
    """An existing top folder tells a real path from a secret key that happens to start with a slash."""
    return not text or (text.startswith("/") and os.path.exists("/" + text.split("/")[1]))
