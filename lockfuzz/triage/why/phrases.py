"""Describes system calls and server requests in plain words, such as "A deletes app.db.lock"."""

from collections.abc import Iterable
from itertools import groupby

from lockfuzz.data.exchange import WAITS
from lockfuzz.data.history import AWAIT, BACKGROUND, CANCEL, CTRL_C, LINE, LOST_REPLY, STORE, Point
from lockfuzz.data.words import duration, joined, shortened
from lockfuzz.triage.why.accesses import BETWEEN_CALLS, OUTSIDE, Access, AccessLog, TracedCall

_LONGEST_REQUEST, _LONGEST_RESULT = 72, 40
# Each phrase says what a successful system call of that name does to a file. `{}` stands for the file's name.
_VERBS = {
    "open": "opens {}",
    "close": "closes a descriptor of {}",
    "stat": "looks at {}",
    "access": "looks at {}",
    "read": "reads {}",
    "readlink": "reads the link {}",
    "listdir": "lists {}",
    "listxattr": "reads the attributes of {}",
    "getxattr": "reads an attribute of {}",
    "setxattr": "sets an attribute of {}",
    "removexattr": "removes an attribute of {}",
    "write": "writes {}",
    "truncate": "truncates {}",
    "utime": "sets the time of {}",
    "unlink": "deletes {}",
    "rmdir": "deletes {}",
    "corrupt": "overwrites {}",
    "bind": "binds {}",
}
_CONTAINERS = {
    "own name": "with another host name and other PIDs",
    "same name": "with the same host name but other PIDs",
    "same name and PID": "and has the same host name and PID as the last holder",
    "own name, same PID": "with another host name but the same PID as the last holder",
}
_FAILURES = {"ENOENT": "finds no {}", "EEXIST": "finds that {} exists", "EADDRINUSE": "finds {} in use"}


def actor(call: TracedCall) -> str:
    """Returns who made a call, as the subject of a sentence."""
    action = call.action
    if call.kind == OUTSIDE:
        return "something outside the lock"
    if call.is_an_orphans:
        return f"a process that {call.worker} had started"
    if call.is_a_rerun:
        return f"the next run of {call.worker}"
    if call.parent:
        return f"{call.parent}'s forked child {call.worker}"
    if action.thread:
        return f"{call.worker}'s {'background' if action.thread == BACKGROUND else 'second'} thread"
    return f"{call.worker}'s second lock object" if action.slot else call.worker


def actor_in_context(log: AccessLog, call: TracedCall) -> str:
    """Returns who made a call, with a clause about what sets that worker apart, such as a container."""
    steps = [event.action for event in log.history[: call.step] if event.action.worker == call.worker != ""]
    if container := next((action.container for action in steps if action.container), ""):
        return f"{actor(call)}, which is in a container {_CONTAINERS[container]},"
    if skew := next((action for action in steps if action.kind == "skew"), None):
        return f"{actor(call)}, whose wall clock is {duration(skew.seconds)} {skew.how},"
    return f"{actor(call)}, which runs the other lock," if any(action.beside for action in steps) else actor(call)


def call_name(call: TracedCall) -> str:
    """Returns a name for a call, such as "A's release"."""
    if call.kind in (OUTSIDE, "beat") or call.is_an_orphans:
        return actor(call)
    if call.kind == BETWEEN_CALLS:
        is_exiting = call.action.kind in ("exit", "crash")
        return f"the exit handler of {actor(call)}" if is_exiting else actor(call)
    kind = {"check": "held()", "work": "call"}.get(call.kind, call.kind)
    if call.is_a_retry:
        kind = "second try at its release"
    return f"{call.worker}'s {kind}" if actor(call) == call.worker else f"the {kind} of {actor(call)}"


def file_name(access: Access) -> str:
    """Returns the file, folder or address that an access is about."""
    syscall = access.syscall
    name = access.database or access.destination or syscall.file or syscall.other
    return "the folder" if name == "." else name


def does(access: Access) -> str:
    """Returns what an access did, as a verb phrase in the present tense."""
    syscall = access.syscall
    if syscall.truth:
        return f"{_plainly(access)} ({syscall.truth})"
    return _meets_a_fault(access) if syscall.injected else _plainly(access)


def _meets_a_fault(access: Access) -> str:
    syscall = access.syscall
    if syscall.fault in (CANCEL, CTRL_C):
        where = "an await" if syscall.name == AWAIT else f"its {syscall.name}"
        return f"{'is cancelled' if syscall.fault == CANCEL else 'gets Ctrl-C'} at {where}"
    if syscall.name == "send":
        return f"{_plainly(access)} but loses the {'reply' if syscall.fault == LOST_REPLY else 'request'}"
    if syscall.name == "thread":
        return "fails to start a thread"
    if access.is_ok:
        return f"writes only part of its data to {file_name(access)}"
    return joined(" on ", (f"gets {syscall.error} from {syscall.name}", syscall.file))


def _plainly(access: Access) -> str:
    syscall, name = access.syscall, file_name(access)
    if syscall.name == "send":
        return f"sends `{shortened(syscall.other, _LONGEST_REQUEST)}`"
    if syscall.name == STORE:
        return f"completes its {syscall.file}"
    if access.is_a_probe:
        return _probe(access)
    if access.database and (access.changes or access.looks):
        return f"{'writes to' if access.changes else 'reads'} the database {name}"
    if access.asks_for_a_lock and syscall.name != "bind" and syscall.error in ("", WAITS, "EAGAIN", "EACCES"):
        verb = {"": "locks", WAITS: "waits for the lock on"}.get(syscall.error, "is refused the lock on")
        return f"{verb} {name}"
    if not access.is_ok:
        missing = syscall.file if syscall.error == "ENOENT" else name
        return _FAILURES.get(syscall.error, f"gets {syscall.error} from {syscall.name} on {{}}").format(missing)
    return _success(access).format(name)


def _success(access: Access) -> str:
    """Returns the verb phrase for a successful access to a file, with `{}` in the position of the file's name."""
    syscall = access.syscall
    if access.destination:
        source = "a new file" if access.is_temporary else syscall.file.replace("{", "{{").replace("}", "}}")
        return f"{'renames' if syscall.name == 'rename' else 'links'} {source} to {{}}"
    if access.creates:
        return "creates {}"
    if access.unlocks:
        return "unlocks {}"
    if syscall.request.empties:
        return "empties {}"
    if syscall.name == "read" and not (syscall.error or syscall.answer.value):
        return "reads {} while it is empty"
    if syscall.name == "close" and syscall.writes:  # On NFS, buffered data reaches the server when the file is closed.
        return "flushes its write to {}"
    if access.call.kind == OUTSIDE and access.call.action.how == "replace":
        return "replaces {} with a copy"
    return _VERBS.get(syscall.name, f"calls {syscall.name} on {{}}")


def _probe(access: Access) -> str:
    syscall = access.syscall
    pid = f"{syscall.whom.worker}'s PID" if syscall.whom and syscall.whom.worker else "the PID that it checks"
    if syscall.error in ("ESRCH", "ENOENT"):
        return f"finds no process with {pid}"
    return f"finds a process with {pid}" if access.is_ok else f"gets {syscall.error} when it probes {pid}"


def series(phrases: Iterable[str]) -> str:
    """Joins phrases as in "a, b and c". Empty phrases and immediate repeats are left out."""
    *others, final = [phrase for phrase, _ in groupby(filter(None, phrases))] or [""]
    return f"{', '.join(others)} and {final}" if others else final


def does_all(accesses: Iterable[Access | None]) -> str:
    """Returns what one call did in these accesses, in the order in which it made them."""
    return series(map(does, sorted(filter(None, accesses), key=lambda each: each.order)))


def events(accesses: Iterable[Access]) -> str:
    """Returns who did what in these accesses, as in "A deletes x, and then C creates x"."""
    by_call = groupby(accesses, key=lambda each: actor(each.call))
    return ", and then ".join(f"{who} {does_all(own)}" for who, own in by_call)


def ending(call: TracedCall) -> str:
    """Returns how a call ended, as a verb phrase such as "raises OSError". It is empty if the call is under way."""
    reply = call.reply
    if not reply:
        return ""
    if reply.result:
        return shortened(reply.result, _LONGEST_RESULT)
    if reply.status == "raised":
        return f"raises {reply.error.rpartition('.')[2]}"
    words = {"held": "succeeds", "busy": "reports that the lock is busy", "hung": "never ends"}
    return words.get(reply.status, "returns")


def ignored_answer(log: AccessLog, acquire: TracedCall) -> str:
    """Returns a sentence if an acquire succeeded although the server had granted the lock only to others."""
    granted = log.event(acquire.last_step).granted if acquire.status == "held" else ()
    has_asked = any("advisory lock" in each.syscall.subject for each in acquire.accesses)
    if not (has_asked and granted) or acquire.worker in granted:
        return ""
    return f"The server does not grant {acquire.worker} the lock, but its acquire ignores that answer and succeeds."


def before(point: Point) -> str:
    """Returns where a call is paused, as in "before write"."""
    if point.syscall in (LINE, AWAIT):
        return "between two lines of Python"
    if point.syscall == STORE:
        return f"inside its {point.file}, before that writes"
    return f"before it sends {point.file}" if point.syscall == "send" else f"before its next {point.syscall}"


def time_passes(seconds: float) -> str:
    return f"{duration(seconds)} pass" if seconds >= 1 else ""


def sentence(text: str) -> str:
    """Capitalizes the text and adds a full stop. The text must not begin with the name of a file."""
    return f"{text[:1].upper()}{text[1:]}."
