"""Puts calls and accesses into plain words, such as "A's release" and "deletes app.db.lock"."""

from lockfuzz.data.exchange import WAITS
from lockfuzz.data.history import AWAIT, BACKGROUND, BODY_RAISES, CANCEL, CTRL_C, LOST_REPLY, STORE
from lockfuzz.data.words import joined, shortened
from lockfuzz.hazards import ACTION_KINDS
from lockfuzz.triage.why.accesses import BETWEEN_CALLS, OUTSIDE, Access, AccessLog, TracedCall

_LONGEST_REQUEST, _LONGEST_RESULT = 100, 40
_VERBS = {
    **dict.fromkeys(("stat", "access"), "finds"),
    **dict.fromkeys(("unlink", "rmdir"), "deletes"),
    **{name: f"{name}s" for name in ("open", "read", "write", "truncate", "bind")},
    "close": "closes a descriptor of",
    "readlink": "reads the link",
    "listdir": "lists",
    "utime": "sets the time of",
}
_FAILURES = {"ENOENT": "finds no {}", "EEXIST": "finds that {} exists", "EADDRINUSE": "finds {} in use"}
_CONTAINERS = {
    "own name": "another host name and other PIDs",
    "same name": "the same host name but other PIDs",
    "same name and PID": "the same host name and PID as the last holder",
    "own name, same PID": "another host name but the same PID as the last holder",
}


def call_name(log: AccessLog, call: TracedCall) -> str:
    action, who = call.action, call.worker
    if call.kind == OUTSIDE:
        return "something outside the lock"
    if call.is_an_orphans:
        return f"a process that {who} had started"
    if action.thread == BACKGROUND:
        return f"{who}'s background thread"
    if call.kind == BETWEEN_CALLS:
        return f"{who}'s exit handler" if action.kind in ("exit", "crash") else who
    if log.model.is_one_call_each:
        return f"the next run of {who}" if call.is_a_rerun else who
    return f"{who}'s {'held()' if call.kind == 'check' else call.kind}"


def circumstances(log: AccessLog, call: TracedCall) -> str:
    """Returns what sets a call apart from a plain one, such as "in a second thread"."""
    action, is_a_call = call.action, call.kind != BETWEEN_CALLS
    was_holding = call.step > 1 and call.worker in log.renewals[call.step - 2]
    births = (each.action for each in log.calls if each.worker == call.worker and each.action.container)
    container = next((each.container for each in births), "")
    parts = {
        f"in a container with {_CONTAINERS.get(container)}": container,
        "with the other lock": action.beside,
        "in a second thread": action.thread == 1,
        "on a second lock object": action.slot,
        "as a reader": action.shared and call.kind == "acquire",
        f"by another path ({action.alias})": action.alias and call.kind == "acquire",
        f"for {action.resource}": is_a_call and action.resource != log.history[0].action.resource,
        "nested in its own hold": was_holding and call.kind == "acquire" and not (action.thread or action.slot),
        "after its with block has raised": action.how == BODY_RAISES,
    }
    return joined(" and ", (words for words, applies in parts.items() if applies))


def ending(call: TracedCall) -> str:
    reply = call.reply
    if not reply:
        return "" if call.last_step else "keeps waiting"
    if reply.result:
        return shortened(reply.result, _LONGEST_RESULT)
    words = {"held": "succeeds", "busy": "gives up", "hung": "never ends", "yes": "says yes", "no": "says no"}
    words |= {"raised": f"raises {reply.error.rpartition('.')[2]}", "rested": ""}
    return words.get(reply.status, "returns") + f", naming {reply.names} as the holder" * bool(reply.names)


def does(access: Access) -> str:
    """Returns what an access did, as a verb phrase in the present tense."""
    syscall, action = access.syscall, access.call.action
    if access.call.kind == OUTSIDE:
        return ACTION_KINDS[action.kind].told(action)
    if syscall.truth:
        return f"{_plainly(access)} ({syscall.truth})"
    if not syscall.injected:
        return _plainly(access)
    if syscall.fault in (CANCEL, CTRL_C):
        where = "an await" if syscall.name == AWAIT else f"its {syscall.name}"
        anyway = f", which still {_plainly(access)}" if access.changes else ""
        return f"{'is cancelled' if syscall.fault == CANCEL else 'gets Ctrl-C'} at {where}{anyway}"
    if syscall.name == "send":
        return f"sends {_statement(access)} but loses the {'reply' if syscall.fault == LOST_REPLY else 'request'}"
    if not syscall.error:
        return f"writes only part of its data to {access.name}"
    return joined(" on ", (f"gets {syscall.error} from {syscall.name}", syscall.file))


def _statement(access: Access) -> str:
    return f"`{shortened(access.syscall.other, _LONGEST_REQUEST)}`"


def _plainly(access: Access) -> str:
    syscall, error, name = access.syscall, access.syscall.error, "the folder" if access.name == "." else access.name
    if syscall.name == STORE:
        return f"completes its {syscall.file}"
    if access.is_a_request:
        return f"sends {_statement(access)}" + f" (answer: {syscall.answer.data})" * bool(syscall.answer.data)
    if access.is_a_probe:
        pid = f"{syscall.whom.worker}'s PID" if syscall.whom and syscall.whom.worker else "the PID that it checks"
        found = {"": "a", "ESRCH": "no", "ENOENT": "no"}.get(error)
        return f"finds {found} process with {pid}" if found else f"gets {error} when it probes {pid}"
    if access.database and not (error and syscall.request.takes_a_lock):
        return f"{'writes to' if access.changes else 'reads'} the database {name}"
    if syscall.request.takes_a_lock and error in ("", WAITS, "EAGAIN", "EACCES"):
        verb = {"": "locks", WAITS: "waits for the lock on"}.get(error, "is refused the lock on")
        return f"{verb} {name}"
    if error:
        text = _FAILURES.get(error, f"gets {error} from {syscall.name} on {{}}")
        return text.format(syscall.file if error == "ENOENT" else name)
    if access.destination:
        source = "a temporary file" if "*" in syscall.file else syscall.file
        return f"{'renames' if syscall.name == 'rename' else 'links'} {source} to {name}"
    specials = {
        f"creates {name}": access.creates,
        f"unlocks {name}": syscall.request.unlocks,
        f"empties {name}": syscall.request.empties,
        f"reads {name} while it is empty": syscall.name == "read" and not _has_content(access),
        f"flushes its write to {name}": syscall.name == "close" and syscall.writes,  # As a client of NFS does.
    }
    usual = f"{_VERBS.get(syscall.name, f'calls {syscall.name} on')} {name}"
    return next((words for words, applies in specials.items() if applies), usual)


def _has_content(read: Access) -> bool:
    """A read of no bytes may also have come to the end of a file."""
    own = (each.syscall for each in read.call.accesses if each.order <= read.order and each.things & read.things)
    moves = (each for each in own if each.inode == read.syscall.inode and each.name in ("read", "write", "seek"))
    return read.syscall.request.offset > 0 or any(each.answer.value for each in moves)
