"""Generates small locks from a seed. A lock is made of instructions, each of which is at most one system call.

`runtime.py` shows what each instruction does. This file and `interleaver.py` share no code with the engine.
"""

from random import Random
from typing import NamedTuple

# These values say what happens when an instruction fails: it is retried, the call reports busy, or the next instruction
# runs. A positive value skips that many instructions.
WAIT, BUSY, GO_ON = -2, -1, 0


class Instruction(NamedTuple):
    name: str
    file: str = ""
    on_failure: int = GO_ON


class Program(NamedTuple):
    acquire: tuple
    refusal: tuple  # These instructions run before a failed acquire reports busy.
    release: tuple
    at_exit: tuple = ()


def parse(text):
    """Parses a text such as "create f, trylock f!, read f>2" into instructions.

    A suffix says what happens if the instruction fails: `!` reports busy, `~` retries, and `>2` skips two instructions.
    """
    code = []
    for words in filter(None, map(str.strip, text.split(","))):
        words, _, skip = words.partition(">")
        on_failure = BUSY if "!" in words else WAIT if "~" in words else int(skip or 0)
        code.append(Instruction(*words.rstrip("!~").split(), on_failure=on_failure))
    return code


def _kernel_lock(pick):
    # The instruction `first` fails once the lock object has held the lock, and `unrefused` fails once it has been
    # refused.
    check = pick(
        "", "", "fstat f, same f!", "fstat f, same f!", "first>2, fstat f, same f!", "unrefused>2, fstat f, same f!"
    )
    acquire = f"create f, {pick('trylock f!', 'trylock f!', 'lock f', 'trylock f~')}, {check}, {pick('', 'sign f')}"
    return acquire, pick("", "unlock f", "unlink f", "unlock f, unlink f", "unlink f, unlock f", "close f, unlink f")


def _marker(pick):
    return pick(
        ("exclusive f!, close f", "unlink f"),
        ("exclusive f~, close f", "unlink f"),
        ("mkdir d!", "rmdir d"),
        ("mkdir d~", "rmdir d"),
        ("absent f!, create f, close f", "unlink f"),
        ("absent f~, create f, close f", "unlink f"),
        ("absent d!, exclusive f!, mkdir d, unlink f, close f", "rmdir d"),
        ("first>1, absent f!, exclusive f, close f", "unlink f"),
    )


def _link_with_a_pid(pick):
    clear = pick(
        "dead!, unlink l",
        "dead!, rename l!",
        "dead!, readlink l, dead!, unlink l",
        "dead!, first>2, readlink l, dead!, unlink l",
    )
    acquire = f"readlink l>{clear.count(',') + 1}, {clear}, symlink l!, {pick('', 'readlink l!, mine!')}"
    return acquire, pick("unlink l", "readlink l>2, mine>1, unlink l")


def _file_with_a_pid(pick):
    return pick(
        (f"create f, read f>1, dead!, sign f, {pick('', 'read f!, mine!')}", "clear f"),
        ("open f>4, read f!, dead!, unlink f, close f, exclusive f!, sign f", "unlink f"),
        ("open f>4, read f>1, dead!, unlink f, close f, exclusive f!, sign f", "unlink f"),
    )


# A mutation may insert one of these instructions at a random position.
_STRAYS = parse("unlink f, close f, unlock f, absent f!, trylock f!, clear f, unlink l, rmdir d, close g, unlink g")


# A habit does something only now and then. `third` counts in the process's memory, and succeeds every third time.
# `size` reads a counter that all processes share, `grow` adds one to what was read, and `worn` says whether that was 2.
_EVERY_THIRD_TIME, _ONCE_IT_IS_WORN = "third>1, {}", "size c, grow c, worn>1, {}"


def _mutate(random, code):
    """Changes the code in place: drops, swaps or inserts an instruction, or makes one ignore its failure."""
    at, how = random.randrange(len(code)), random.choice(("drop", "swap", "ignore", "insert"))
    if how == "drop":
        del code[at]
    elif how == "swap":
        code[at : at + 2] = reversed(code[at : at + 2])
    elif how == "ignore":
        code[at] = code[at]._replace(on_failure=GO_ON)
    else:
        code.insert(at, random.choice(_STRAYS))


def program(seed):
    random = Random(seed)

    def pick(*choices):
        return random.choice(choices)

    acquire, release = pick(_kernel_lock, _marker, _link_with_a_pid, _file_with_a_pid)(pick)
    kept_open = acquire
    if guard := pick("", "", "lock g", "trylock g!"):
        acquire = f"create g, {guard}, {acquire}, close g"
        release = pick(release, f"create g, lock g, {release}")
    acquire, refusal, release = parse(acquire), parse(pick(*[""] * 12, "unlink f", "unlink l")), parse(release)
    for _ in range(pick(0, 0, 1, 1, 2)):
        if code := pick(acquire, acquire, release):
            _mutate(random, code)
    closes = parse("close f, close g")
    if "trylock f" in kept_open and pick(False, False, True):  # The lock object keeps its file open between calls.
        closes = parse("unlock f, close g")
    at_exit = parse(pick(*[""] * 8, "unlink f", "readlink l>2, mine>1, unlink l", "readlink l>2, dead>1, unlink l"))
    if habit := pick("", "", "", _EVERY_THIRD_TIME, _ONCE_IT_IS_WORN):
        code = pick(acquire, refusal, release)
        at = pick(0, len(code))
        code[at:at] = parse(habit.format(pick("unlink f", "unlink f", "unlink l", "rmdir d", "clear f")))
    return Program(tuple(acquire), (*refusal, *closes), (*release, *closes), tuple(at_exit))


def source(lock):
    """Returns the text of a Python module whose class `Lock` runs the generated lock with real system calls."""
    parts = (f"    {name}_code = {[tuple(each) for each in code]}\n" for name, code in lock._asdict().items())
    return "from generated.runtime import Runtime\n\nclass Lock(Runtime):\n" + "".join(parts)
