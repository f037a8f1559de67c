"""Describes what was learned about a target in one line, for the user."""

from lockfuzz.data.words import joined
from lockfuzz.oracle.model import model_of
from lockfuzz.trial.executor import Setup
from lockfuzz.world.launch.launcher import Start


def describe(setup: Setup, name: str, *, waits: bool) -> str:
    recipe, traits = setup.calling.recipe, setup.traits
    if operations := model_of(traits).operations:
        refusal = f"a refusal is {' or '.join(recipe.busy)}" if recipe.busy else ""
        return joined("; ", (f"each worker is a process that runs {' or '.join(operations)}", refusal))
    busy = [kind.rpartition(".")[2] for kind in recipe.busy] or ["None" if recipe.none_is_busy else "False"]
    making = "" if recipe.call == "target" else f"lock = {recipe.call}"
    release = "" if traits.held_until_exit else recipe.release
    code = joined("; ", (making, recipe.acquire, recipe.work, release)).replace("target(", f"{name}(", 1)
    may_nest = not (traits.is_command or traits.operations or traits.held_until_exit)
    in_python = traits.is_in_python
    facts = [
        (in_python, code.replace("module.", "")),
        (traits.is_a_driver, "a driver"),
        (waits, "waits when busy"),
        (in_python and not waits, f"when busy it {'raises' if recipe.busy else 'returns'} {' or '.join(busy)}"),
        (bool(traits.operations), "work() takes the lock itself"),
        (traits.held_until_exit, "held until its process ends"),
        (may_nest, "reentrant" if traits.reentrant else "not reentrant"),
        (traits.process_wide, "held by the whole process"),
        (traits.lease.seconds > 0, f"a lease of {traits.lease.seconds:g} s"),
        (traits.lease.renews, "a living holder keeps it for longer"),
        (traits.has_background, "a holder acts between calls"),
        (traits.capacity > 1, f"{traits.capacity} holders at a time"),
        (traits.has_shared, "readers or one writer"),
        (recipe.path_is != "missing", f"wants an existing {recipe.path_is}"),
        (traits.medium.files and not traits.takes_path, "takes no path"),
        (setup.start is not Start.FORKED, f"each worker is {setup.start.value}"),
    ]
    return "; ".join(text for is_so, text in facts if is_so) or "ends without running {hold} when busy"
