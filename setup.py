"""Installs the top-level folder strategies/ as `lockfuzz.strategies`. Everything else is in pyproject.toml.

The symlink lockfuzz/strategies serves tools that read a checkout. A build cannot rely on it, because pip unpacks a
symlink in a zip archive as a plain file.
"""

from setuptools import find_packages, setup

setup(
    packages=[
        *find_packages(include=["lockfuzz*"], exclude=["lockfuzz.strategies*"]),
        *(f"lockfuzz.{name}" for name in find_packages(include=["strategies*"])),
    ],
    package_dir={"lockfuzz": "lockfuzz", "lockfuzz.strategies": "strategies"},
)
