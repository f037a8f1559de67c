"""Writes the JSON schemas of the stored formats, from the data classes and the lists of actions and invariants.

Run it with `./dev python suite/schemas.py`.
"""

import json
from dataclasses import fields
from importlib import resources
from pathlib import Path

import msgspec

from lockfuzz.data.finding import FORMAT, Finding
from lockfuzz.data.history import Syscall
from lockfuzz.data.results import Run
from lockfuzz.data.verdict import EXIT_STATUS
from lockfuzz.hazards import ACTION_KINDS
from lockfuzz.oracle.invariants import INVARIANTS
from lockfuzz.report.files import ALWAYS_IN_A_RESULT, INLINED, FindingEntry, as_json
from lockfuzz.trial.validate import MOST_STEPS

FOLDER = Path(str(resources.files("lockfuzz.report")))


def _schema(kind, title):
    """Returns the schema of a data class, without its private fields and with the required format number."""
    definitions = msgspec.json.schema(kind)["$defs"]
    for name in ("Request", "Answer", "Span", "Status", "Whom"):
        definitions.pop(name, None)
    for each in fields(Syscall):
        if not each.compare and "Syscall" in definitions:
            del definitions["Syscall"]["properties"][each.name]
    for definition in definitions.values():
        del definition["title"]
        definition["properties"] = {name: each for name, each in definition["properties"].items() if name[0] != "_"}
    top = definitions.pop(kind.__name__)
    top["properties"] = {"format": {"const": FORMAT}, **top["properties"]}
    top["required"] = ["format", *top["required"]]
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": title, **top, "$defs": definitions}


def finding_schema():
    schema = _schema(Finding, "lockfuzz finding")
    schema["properties"] |= {"invariant": {"enum": list(INVARIANTS)}, "kind": {"enum": ["bug", "limit"]}}
    schema["properties"]["schedule"] |= {"minItems": 1, "maxItems": MOST_STEPS}
    schema["$defs"]["Action"]["properties"]["kind"] = {"enum": list(ACTION_KINDS)}
    return schema


def summary_schema():
    """Returns the schema of summary.json, which has a short entry where a `Result` has a whole finding."""
    schema, entry = _schema(Run, "lockfuzz run summary"), _schema(FindingEntry, "")
    schema["required"].append("targets")
    result = schema["$defs"]["Result"]
    for name in INLINED:
        del result["properties"][name]
        result["properties"] |= schema["$defs"].pop(name.capitalize())["properties"]
    result["required"] += [*ALWAYS_IN_A_RESULT, "findings"]
    result["properties"]["verdict"] = {"enum": list(EXIT_STATUS)}
    result["properties"]["findings"]["items"] = {"$ref": "#/$defs/FindingEntry"}
    del entry["properties"]["format"]
    of_findings = {"Finding", *finding_schema()["$defs"]}
    schema["$defs"] = {name: each for name, each in schema["$defs"].items() if name not in of_findings}
    schema["$defs"]["FindingEntry"] = {
        "type": "object",
        "properties": entry["properties"],
        "required": entry["required"][1:],
    }
    return schema


def texts():
    """Returns the text that each schema file should have, by the file's path."""
    schemas = {"finding": finding_schema(), "summary": summary_schema()}
    return {FOLDER / f"{name}.schema.json": as_json(json.loads(json.dumps(schema))) for name, schema in schemas.items()}


if __name__ == "__main__":
    for path, text in texts().items():
        path.write_text(text)
