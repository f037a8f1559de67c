"""The drivers that `lockfuzz init --language` writes. Each has a correct lock, which the user replaces."""

import shlex
from pathlib import Path
from typing import NamedTuple


class Starter(NamedTuple):
    file: str
    # In these commands, {file} is the source's path. Without its suffix, it is {program}, or {folder}/{name}.
    build: str
    run: str

    def source(self, output: Path) -> str:
        """Returns the driver's source for the file `output`. A Java class is renamed to match that file's name."""
        text = Path(__file__).with_name(self.file).read_text(encoding="utf-8")
        return text.replace("class LockDriver", f"class {output.stem}")

    def commands(self, output: Path) -> str:
        """Returns the shell command line that builds the driver in `output` and checks it with lockfuzz."""
        program = output.with_suffix("")
        words = {"file": output, "program": program if program.parent.name else f"./{program}"}
        words |= {"folder": output.parent, "name": output.stem}
        quoted = {name: shlex.quote(str(word)) for name, word in words.items()}
        check = shlex.join(["lockfuzz", "check", "--driver", f"{self.run.format(**quoted)} {{path}}"])
        return f"{self.build.format(**quoted)} && {check}" if self.build else check


STARTERS = {
    "node": Starter("lock-driver.cjs", "", "node {file}"),
    "go": Starter("lock-driver.go", "go build -o {program} {file}", "{program}"),
    "rust": Starter("lock-driver.rs", "rustc -o {program} {file}", "{program}"),
    "java": Starter("LockDriver.java", "javac {file}", "java -cp {folder} {name}"),
    "sh": Starter("lock-driver.sh", "", "sh {file}"),
}
