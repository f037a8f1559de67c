"""Implements the `lockfuzz` command."""

from lockfuzz.cli.arguments import main

__all__ = ["main"]
