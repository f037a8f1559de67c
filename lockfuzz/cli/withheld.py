"""Keeps secrets out of generated files, which users commit. What a report masks, such a file reads from a variable."""

import ast
import os
from collections.abc import Sequence
from itertools import count

from lockfuzz.data.secrets import Secrets, without_value
from lockfuzz.data.words import printable


class Withheld(ast.NodeTransformer):
    """Collects the environment variables that one generated file needs."""

    def __init__(self, settings: Sequence[str]) -> None:
        self._mask = Secrets(settings).mask
        self._names = {value: name for name, value in os.environ.items()}
        self._names |= {value: name for name, _, value in (each.partition("=") for each in settings)}
        self._needed: dict[str, str] = {}  # Each variable's value, masked.
        self._numbers = count(1)
        self.needs_os = False

    def setting(self, setting: str) -> str:
        """Returns a NAME=VALUE setting as NAME=***, for which lockfuzz looks up the value, or else unchanged."""
        masked = without_value(setting)
        if masked != setting:
            name, _, value = masked.partition("=")
            self._needed[name] = value
        return masked

    def text(self, text: str) -> str:
        """Returns an expression that reads the text from the environment, or "" if the text holds no secret."""
        if self._mask(text) == text:
            return ""
        name = self._names[text] = self._names.get(text) or f"LOCKFUZZ_SECRET_{next(self._numbers)}"
        self._needed[name], self.needs_os = self._mask(text), True
        return f'os.environ["{name}"]'

    def code(self, code: str) -> str:
        """Returns Python code in which each string that holds a secret is read from the environment."""
        return code if self._mask(code) == code else ast.unparse(self.visit(ast.parse(code)))

    def visit_Constant(self, node: ast.Constant) -> ast.expr:
        if isinstance(node.value, str | bytes) and (source := self.text(os.fsdecode(node.value))):
            return ast.parse(source if isinstance(node.value, str) else f"os.fsencode({source})", mode="eval").body
        return node

    def visit_JoinedStr(self, node: ast.JoinedStr) -> ast.expr:
        parts, allowed = map(self.visit, node.values), ast.Constant | ast.FormattedValue
        return ast.JoinedStr([each if isinstance(each, allowed) else ast.FormattedValue(each, -1) for each in parts])

    def instructions(self) -> list[str]:
        if not self._needed:
            return []
        lines = [printable(f"  {name}={masked!r}") for name, masked in self._needed.items()]
        return ["Values that may be secret are left out. Set these environment variables, with *** filled in:", *lines]
