"""Reads and writes the two stored JSON formats: a finding, and the summary of a run."""

import hashlib
import json
import os
import re
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lockfuzz.data.codec import decode, encode, normalized_key, read_json
from lockfuzz.data.errors import UsageError
from lockfuzz.data.finding import FORMAT, Finding
from lockfuzz.data.results import Result, Run
from lockfuzz.data.verdict import EXIT_STATUS
from lockfuzz.trial.validate import check_finding

# A summary has these fields for every target, even when they have their default values.
ALWAYS_IN_A_RESULT = ("schedules", "actions", "seconds", "exhausted")
# A summary has the fields of these parts of a result among those of the result itself.
INLINED = ("subject", "exercised")
# A user may add keys to a finding. One that resembles a field which only describes the finding, as "Status" does, is
# taken for such a key, and is not refused as a misspelling.
_ONLY_DESCRIBE = re.compile("message|evidence|why|fix|causes|status|minimal|labels|history|place|nth|comparison")
# The first release did not write these fields, so a key of that name with another type is the user's own too.
_NEWER = {"place": str, "nth": int, "operations": list, "comparison": list, "causes": list}
_LONGEST_NAME = 60
_LONGEST_LINE = 240


@dataclass(frozen=True)
class FindingEntry:
    invariant: str
    hazards: tuple[str, ...]
    kind: str
    steps: int
    file: str  # Relative to the run's folder.
    status: str = ""
    accepted: str = ""
    place: str = ""


def write_atomically(path: Path, text: str) -> None:
    """Writes the file so that a reader sees the old content or the new, even if this process is killed midway."""
    draft = ""
    try:
        descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=".", suffix=".tmp")
        with open(descriptor, "w", encoding="utf-8", errors="backslashreplace") as file:
            os.fchmod(descriptor, 0o644)
            file.write(text)
        os.replace(draft, path)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}.") from None
    finally:
        with suppress(OSError):
            os.unlink(draft)


def as_json(value: Any, depth: int = 0) -> str:
    """Formats a value as indented JSON, but keeps each small item, such as an action or a system call, on one line."""
    compact = json.dumps(value)
    if not isinstance(value, dict | list) or (depth and len(compact) <= _LONGEST_LINE and '[{"' not in compact):
        return compact
    indent = "  " * (depth + 1)
    if isinstance(value, dict):
        lines = [f"{indent}{json.dumps(key)}: {as_json(item, depth + 1)}" for key, item in value.items()]
    else:
        lines = [indent + as_json(item, depth + 1) for item in value]
    text = compact[0] + "\n" + ",\n".join(lines) + "\n" + indent[2:] + compact[-1]
    return text if depth else text + "\n"


def finding_data(finding: Finding) -> dict[str, Any]:
    return {"format": FORMAT, **encode(finding, keep=("hazards", "kind"))}


def parse_finding(data: Mapping[str, Any], origin: object) -> Finding:
    try:
        if data.get("format") != FORMAT:
            raise UsageError(f"its format is {data.get('format')!r}, and this lockfuzz reads {FORMAT}")
        finding = decode(Finding, {key: value for key, value in data.items() if not _is_the_users(key, value)})
        check_finding(finding)
    except UsageError as error:
        raise UsageError(f"{origin} is not a valid finding: {str(error).rstrip('.')}.") from None
    return finding


def _is_the_users(key: str, value: object) -> bool:
    if key in _NEWER:
        return type(value) is not _NEWER[key]
    return key != normalized_key(key) and bool(_ONLY_DESCRIBE.fullmatch(normalized_key(key)))


def read_finding(path: Path) -> Finding:
    return parse_finding(read_json(path, FORMAT), path)


def slug(target: str) -> str:
    """Turns a target's name into a file name. A name that has to be altered gets a hash, so that it stays unique."""
    if re.fullmatch(rf"[\w-]{{1,{_LONGEST_NAME}}}", target, re.ASCII):
        return target
    readable = re.sub(r"[^\w]+", "-", target.replace(".py:", ":"), flags=re.ASCII).strip("-")[-_LONGEST_NAME:]
    return f"{readable.strip('-') or 'target'}-{hashlib.sha256(os.fsencode(target)).hexdigest()[:4]}"


def file_of(finding: Finding) -> str:
    """Returns the path of the finding's JSON file, relative to the run's folder."""
    name = "-".join((slug(finding.target), finding.invariant, *finding.hazards))
    return f"findings/{name}.json" if finding.nth == 1 else f"findings/{name}-{finding.nth}.json"


def summary_data(run: Run) -> dict[str, Any]:
    return {
        "format": FORMAT,
        **encode(replace(run, targets=()), keep=("profile",)),
        "targets": [_entry(each) for each in run.targets],
    }


def _entry(result: Result) -> dict[str, Any]:
    findings = [
        encode(FindingEntry(f.invariant, f.hazards, f.kind, len(f.schedule), file_of(f), f.status, f.accepted, f.place))
        for f in result.findings
    ]
    keep = (*ALWAYS_IN_A_RESULT, "blind_spots") if result.sweep else ALWAYS_IN_A_RESULT
    entry = encode(replace(result, findings=(), _examples=()), keep=keep)
    for name in INLINED:
        entry |= entry.pop(name, {})
    for name in "spent", "rules":
        if not entry[name]:
            del entry[name]
    return {**entry, "findings": findings}


def read_run(folder: Path) -> Run:
    path = folder / "summary.json"
    data = read_json(path, FORMAT)
    try:
        entries = data["targets"]
        nested = [{**entry, **dict.fromkeys(INLINED, entry), "findings": []} for entry in entries]
        run = decode(Run, {**data, "targets": nested})
        if any(result.verdict not in EXIT_STATUS for result in run.targets):
            raise UsageError("a verdict is none of passed, failed and inconclusive")
        names = [[Path(each["file"]).name for each in entry["findings"]] for entry in entries]
    except (UsageError, KeyError, TypeError) as error:
        raise UsageError(f"{path} is not a valid summary: {error}.") from None
    results = [
        replace(result, findings=tuple(read_finding(folder / "findings" / name) for name in own))
        for result, own in zip(run.targets, names, strict=True)
    ]
    return replace(run, targets=tuple(results))
