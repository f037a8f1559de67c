"""Guesses from names and signatures how a target might be called.

Each guess is written as Python expressions. The likeliest guesses come first, and experiments decide between them.
"""

import re
from collections.abc import Container, Iterator
from typing import Any

from lockfuzz.data.errors import check_expression
from lockfuzz.data.target import BY_EXITING, Medium, Recipe, Target
from lockfuzz.data.words import joined

Parameters = list[tuple[str, bool, str]]  # Each one's name, whether it is required, and its annotation.
Facts = dict[str, Any]  # What `worker/shapes.py` found out about a target or a lock object.

_ACQUIRES = ("acquire", "try_acquire", "acquire_lock", "try_lock", "trylock", "lock", "obtain", "claim", "take")
_RELEASES = ("release", "unlock", "release_lock", "free")
_CLOSES = ("close", "aclose", "remove", "cleanup")
# Passing one of these arguments usually makes a lock try once instead of waiting.
_ONLY_TRY = {
    "blocking": False,
    "block": False,
    "wait": False,
    "nonblocking": True,
    "non_blocking": True,
    "nowait": True,
    "fail_when_locked": True,
    "timeout": 0,
}
_PATH_LIKE = re.compile(r"path|file|name|dir|folder|lock|db|data|url|dsn|conn|\*", re.IGNORECASE)


def calls(target: Target, facts: Facts, medium: Medium) -> list[str]:
    """Returns the expressions that might make a lock from the target, such as `target(path)`, the likeliest first."""
    if target.call:
        return [_expression(target.call, "--call")]
    if target.command:
        return [Recipe().call]
    parameters: Parameters = facts["parameters"]
    if not parameters:
        return ["target()"]
    name, is_required, annotation = parameters[0]
    if name in _ONLY_TRY or not (is_required or _PATH_LIKE.search(name)):
        return [f"target({extra})" for extra in _try_once_arguments(parameters)]
    paths = ["path", "Path(path)"] if medium.files else ["path"]
    if "Path" in annotation and "str" not in annotation:
        paths.reverse()
    with_path = [
        f"target({joined(', ', (path, extra))})" for path in paths for extra in _try_once_arguments(parameters[1:])
    ]
    return with_path if is_required else [*with_path, "target()"]


def has_acquire(target: Target, product: Facts) -> bool:
    """Returns whether the user's flags or the lock object's methods offer any way to acquire or release."""
    ways = (*_ACQUIRES, *_RELEASES, "__enter__", "__aenter__")
    return bool(target.acquire or target.release) or any(name in product["methods"] for name in ways)


def recipes(target: Target, facts: Facts, call: str, product: Facts, path_is: str) -> Iterator[Recipe]:
    """Yields the ways to acquire and release the object that `call` makes, which `product` describes."""
    if target.command:
        yield Recipe(path_is=path_is)
        return
    methods: dict[str, Parameters] = product["methods"]
    busy = busy_names(target)
    none_is_busy = "None" in target.busy
    own = [f"lock.{name}()" for name in _RELEASES if name in methods]
    closes = [f"lock.{name}()" for name in _CLOSES if name in methods]
    contexts = [
        (f"lock.{enter}()", f"lock.{leave}(None, None, None)")
        for enter, leave in (("__enter__", "__exit__"), ("__aenter__", "__aexit__"))
        if enter in methods and leave in methods
    ]
    chosen = _interpretations(target.release, "--release", methods, facts, call) if target.release else []
    if target.release.strip() == BY_EXITING and BY_EXITING not in methods:
        chosen = [BY_EXITING]

    def pairs(acquires: list[str], releases: list[str], *, reusable: bool) -> list[Recipe]:
        return [
            Recipe(call, acquire, release, reusable, busy, none_is_busy, path_is)
            for release in chosen or releases
            for acquire in acquires
        ]

    acquires = [
        f"lock.{name}({extra})" for name in _ACQUIRES if name in methods for extra in _try_once_arguments(methods[name])
    ]
    if target.acquire:
        acquires = _interpretations(target.acquire, "--acquire", methods, facts, call)
    has_no_release = not (own or closes or contexts or _release_functions(facts, call))
    by_methods = pairs(acquires, [BY_EXITING] if has_no_release else own + closes, reusable=True)
    if target.acquire:
        yield from by_methods
        return
    bare = ["os.close(lock)"] if product["type"] == "int" else []
    if product["callable"]:
        bare.append("lock()")
    leaves = [leave for _, leave in contexts]
    releases = own + _release_functions(facts, call) + closes + leaves + bare
    by_call = pairs([""], releases or [BY_EXITING], reusable=False)
    by_context = [recipe for enter, leave in contexts for recipe in pairs([enter], [leave], reusable=False)]
    if facts["is_class"]:
        yield from by_methods + by_call[: len(own)] + by_context + by_call[len(own) :]
    else:
        yield from by_call + by_methods + by_context


def no_known_way(product: Facts) -> str:
    message = f"returned {product['type']}, with no known way to acquire and release"
    if product["methods"] and product["type"] not in ("bool", "int", "str"):
        message += f" among its methods {', '.join(product['methods'])[:99]}"
    return message


def busy_names(target: Target) -> tuple[str, ...]:
    return tuple(name.strip() for name in target.busy.split(",") if name.strip() not in ("", "False", "None"))


def _try_once_arguments(parameters: Parameters) -> list[str]:
    """Returns arguments that ask a lock to try only once, such as `blocking=False`. The last has no optional one."""
    required = [f"{name}={_ONLY_TRY[name]}" for name, needed, _ in parameters if needed and name in _ONLY_TRY]
    optional = [name for name in _ONLY_TRY if any(name == each and not needed for each, needed, _ in parameters)]
    return [", ".join([*required, f"{name}={_ONLY_TRY[name]}"]) for name in optional] + [", ".join(required)]


def _release_functions(facts: Facts, call: str) -> list[str]:
    """Returns the ways to release the lock by a function of its module, such as `module.unlock(lock)`."""
    names = (name for name in facts["functions"] if re.search("release|unlock", name) and not name.startswith("_"))
    return [each for name in names for each in _function_calls(name, facts, call)]


def _function_calls(name: str, facts: Facts, call: str) -> list[str]:
    """Returns the ways to call the function `name` of the target's module with the lock, its path, both or neither."""
    path, parameters = "Path(path)" if "Path(path)" in call else "path", facts["functions"][name]
    required = [each for each, needed, _ in parameters if needed]
    first_name = next((each for each, _, _ in parameters), "")
    by_path = re.search("path|file|name|dir", first_name) is not None
    singles = [path, "lock"] if by_path else ["lock", path]
    by_count = {0: [*singles, ""] if parameters else [""], 1: singles, 2: [f"lock, {path}", f"{path}, lock"]}
    return [f"module.{name}({arguments})" for arguments in by_count.get(len(required), ())]


def _interpretations(text: str, flag: str, methods: Container[str], facts: Facts, call: str) -> list[str]:
    """Returns the expressions that the text of an --acquire or --release flag might stand for.

    `close`, `acquire(timeout=0)`, `drop(path)` and `lock.create(os.getpid())` are all accepted.
    """
    text = text.strip().removeprefix(".")
    if text.isidentifier():
        is_function = text not in methods and text in facts["functions"]
        return _function_calls(text, facts, call) if is_function else [_expression(f"lock.{text}()", flag)]
    # A dotted name without parentheses names the function to call.
    if all(part.isidentifier() for part in text.split(".")):
        text += "()"
    called = re.match(r"(\w+)\(", text)
    if not called:
        return [_expression(text, flag)]
    as_function, as_method = _expression(text, flag), _expression(f"lock.{text}", flag)
    if re.search(r"\b(lock|handle)\b", text[called.end() :]):
        return [as_function]
    return [as_method] if called[1] in methods else [as_function, as_method]


def _expression(text: str, flag: str) -> str:
    text = text.strip().replace("{path}", "path")
    check_expression(flag, text)
    return text
