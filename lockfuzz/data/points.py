"""Says at which files a search may pause or kill a call."""

from dataclasses import dataclass
from fnmatch import fnmatchcase

from lockfuzz.data.names import stable_name


@dataclass(frozen=True, slots=True)
class Points:
    focus: tuple[str, ...] = ()  # The user's globs. With none, every file is in focus.
    # The stable names of the folders that a racing operation makes for itself, each with a slash at its end.
    private: tuple[str, ...] = ()

    def allows(self, *names: str) -> bool:
        """Takes the short name of a call's file, and any other name by which the user may know the call."""
        if self.private and stable_name(names[0]).startswith(self.private):
            return False
        return not self.focus or any(_matches(name, glob) for name in names if name for glob in self.focus)


def _matches(name: str, glob: str) -> bool:
    """A glob that matches a folder matches all that is in it."""
    glob = glob.removeprefix("{path}/").removeprefix("./").rstrip("/")
    return glob in ("", ".", "{path}") or fnmatchcase(name, glob) or fnmatchcase(name, f"{glob}/*")
