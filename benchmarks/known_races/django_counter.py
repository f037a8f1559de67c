"""Races increments of a counter in Django's file-based cache."""

from django.core.cache.backends.filebased import FileBasedCache


def prepare(path):
    FileBasedCache(path, {}).set("hits", 0)


def operation(path):
    return FileBasedCache(path, {}).incr("hits")
