"""Races downloads of one file through fsspec's `simplecache`."""

from pathlib import Path

import fsspec.implementations.cached


def prepare(path):
    Path(path, "remote").write_text("the whole of a remote file")


def operation(path):
    with fsspec.open(f"simplecache::file://{path}/remote", simplecache={"cache_storage": f"{path}/cache"}) as file:
        return file.read()
