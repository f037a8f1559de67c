"""The drivers that `lockfuzz init --language` writes. Each is a sound lock, for the user to replace with their own."""

import shlex
from pathlib import Path
from typing import NamedTuple


class Starter(NamedTuple):
    file: str
    # In these two commands, {file} is the source, {program} is that without its suffix, and {name} is its last part.
    build: str
    run: str

    def source(self, output: Path) -> str:
        """Java wants a class to have the name of its file."""
        text = Path(__file__).with_name(self.file).read_text(encoding="utf-8")
        return text.replace("class LockDriver", f"class {output.stem}")

    def commands(self, output: Path) -> str:
        """The shell line that builds the driver and checks it."""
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
