"""Measures how much of a run lockfuzz can predict from earlier runs, and how often it is wrong.

Each target runs random schedules under pause, crash and clock, and then the same ones again. Each run is predicted
from the runs before it, up to its first step that is unknown.

python benchmarks/predictions.py [--schedules 300] [--seed 0] [TARGET ...]
"""

import argparse
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

SUITE = Path(__file__).resolve().parent.parent / "suite"
sys.path.insert(0, str(SUITE))

from foresight import measure  # noqa: E402

from lockfuzz.cli.starters import STARTERS  # noqa: E402
from lockfuzz.targets import BUNDLED  # noqa: E402


def driver(language: str, folder: Path) -> dict[str, str]:
    starter = STARTERS[language]
    file = folder / starter.file
    file.write_text(starter.source(file))
    words = {"file": file, "program": file.with_suffix(""), "folder": folder, "name": file.stem}
    quoted = {name: shlex.quote(str(word)) for name, word in words.items()}
    subprocess.run(starter.build.format(**quoted), shell=True, check=True)
    return {"driver": f"{starter.run.format(**quoted)} {{path}}"}


def main() -> int:
    targets = {name: {"target": name} for name, bundled in BUNDLED.items() if not bundled.needs}
    targets["SQLite lease"] = {"target": f"{SUITE}/locks/repeating.py:InSQLite"}
    targets["heartbeat"] = {"target": f"{SUITE}/locks/renewing.py:Renews"}
    targets["shell"] = {"command": "flock -n {path} {hold}"}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[*targets, "node", "go", "java"], metavar="TARGET")
    parser.add_argument("--schedules", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    print(
        "| Target | Nodes | Steps | Predicted | Wrong | New nodes, again | Predicted, again | Wrong, again | Remarks |"
    )
    print("| --- " * 9 + "|")
    predicted, wrong = 0, []
    for name in arguments.names:
        with tempfile.TemporaryDirectory() as folder:
            options = {"target": None, **(targets.get(name) or driver(name, Path(folder)))}
            outcome = measure(schedules=arguments.schedules, seed=arguments.seed, **options)
        first, again = outcome.rounds
        remarks = {
            "each worker has its own tree": not outcome.are_alike,
            "its sleeps vary": outcome.has_erratic_sleeps,
            "it differs by itself": outcome.variation,
            "the length of PIDs changed": len(outcome.digits) > 1,
            f"the model was wrong about {', '.join(outcome.wrong_answers)}": outcome.wrong_answers,
            **{f"{count} end at {cause}": True for cause, count in again.unknown.most_common(2)},
        }
        print(
            f"| {name} | {first.nodes:,} | {first.steps:,} | {first.predicted / first.steps:.0%}"
            f" | {len(first.mispredictions)} | {again.nodes - first.nodes:,} | {again.predicted / again.steps:.0%}"
            f" | {len(again.mispredictions)} | {'; '.join(remark for remark, holds in remarks.items() if holds)} |",
            flush=True,
        )
        predicted += first.predicted + again.predicted
        wrong += [f"{name}: {each}" for each in (*first.mispredictions, *again.mispredictions)]
    print(f"\n{len(wrong)} of {predicted:,} predicted steps were wrong.", *wrong, sep="\n")
    return int(len(wrong) > predicted / 1000)


if __name__ == "__main__":
    sys.exit(main())
