"""Tests that lockfuzz starts on the builds and toolchains that its users have. `.ci/versions` runs the real ones."""

import ast
import re
import subprocess
from functools import cache
from pathlib import Path

import pytest
from helpers import NEW_PROCESS, SUITE, cli
from requirements import needs_program

# The names that conda-forge's Python 3.11.0, which was compiled against glibc 2.12, lacks on any kernel.
LACKING = r"""(?x)
    os\.(O_PATH|O_TMPFILE|P_PIDFD|SEEK_DATA|SEEK_HOLE|(GRND|MFD|RWF)_\w+|copy_file_range|getrandom|memfd_create|pidfd_open)
    | fcntl\.F_(OFD_\w+|[GS]ETPIPE_SZ|\w*SEAL\w*)
    | mmap\.MADV_(FREE|HUGEPAGE|NOHUGEPAGE)
    | resource\.(prlimit|RLIMIT_RTTIME)
    | select\.EPOLLEXCLUSIVE
    | signal\.pidfd_send_signal
    | socket\.(AF_(ALG|QIPCRTR|VSOCK)|IPPROTO_MPTCP|(MSG|TCP)_FASTOPEN|NETLINK_CRYPTO|TCP_(NOTSENT_LOWAT|USER_TIMEOUT))
    | time\.CLOCK_(BOOTTIME|TAI)
"""


@cache
def trees():
    files = (path for folder in ("lockfuzz", "strategies") for path in Path(SUITE.parent, folder).rglob("*.py"))
    return [(path.name, ast.parse(path.read_text())) for path in files]


def nodes(kind):
    """Lists each syntax node of one kind in lockfuzz's source, as its file's name and its text."""
    return [(name, ast.unparse(node)) for name, tree in trees() for node in ast.walk(tree) if isinstance(node, kind)]


@pytest.mark.slow
def test_no_pattern_repeats_a_group_possessively():
    """Early Python 3.11 matches `(?:x)++` wrongly, and can loop for ever. The atomic group `(?>(?:x)+)` is safe."""
    assert [each for each in nodes(ast.Constant) if re.search(r"\)[*+?]\+", each[1])] == []


def test_no_source_relies_on_a_name_that_some_builds_of_python_lack():
    used = nodes(ast.Attribute)
    # pidfd.py asks whether the name exists, so that a worker need not load ctypes.
    assert {each for each in used if re.fullmatch(LACKING, each[1])} == {("pidfd.py", "os.pidfd_open")}


@pytest.mark.slow
def test_a_python_built_for_an_old_c_library_runs_a_command(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(f"""
import fcntl, os, re, resource, signal, time
for module in fcntl, os, resource, signal, time:
    for name in dir(module):
        if re.fullmatch({LACKING!r}, module.__name__ + "." + name):
            delattr(module, name)
""")
    options = "--hazards", "none", "--schedules", 0, "--jobs", 1
    done = cli(
        tmp_path, "check", "--command", "flock -n {path} {hold}", *options, prefix=NEW_PROCESS, PYTHONPATH=str(tmp_path)
    )
    assert done.returncode == 0, done.stdout + done.stderr


@needs_program("rustc")
def test_the_rust_starter_compiles_under_every_edition_that_rustc_knows(tmp_path):
    usage = subprocess.check_output(["rustc", "--help"], text=True)
    editions = re.findall(r"\d{4}", re.search("--edition.*", usage)[0])
    assert "2021" in editions
    starter = SUITE.parent / "lockfuzz/cli/starters/lock-driver.rs"
    for edition in editions:
        subprocess.run(
            ["rustc", "--edition", edition, "-Dwarnings", "--emit=metadata", starter], cwd=tmp_path, check=True
        )
