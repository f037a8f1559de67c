"""Says in a sentence or two whether a run calls for action."""

from lockfuzz.data.finding import Finding, by_cause, severity, standing
from lockfuzz.data.results import Run
from lockfuzz.data.verdict import verdict_of
from lockfuzz.data.words import count, joined


def bugs_to_act_on(run: Run) -> list[Finding]:
    """Returns the worst finding of each cause that fails the run, with the new ones first."""
    bugs = _causes(run, "bug")
    return sorted(bugs, key=lambda bug: (bug.status == "known", severity(bug)))


def _causes(run: Run, word: str) -> list[Finding]:
    groups = (group for result in run.targets for group in by_cause(result.findings))
    return [group[0] for group in groups if standing(group[0]) == word]


def headline(run: Run) -> str:
    fixed = sum(len(result.fixed) for result in run.targets)
    progress = f"{count(fixed, 'earlier finding')} {'is' if fixed == 1 else 'are'} fixed." if fixed else ""
    return joined(" ", (_what_needs_action(run), progress))


def _what_needs_action(run: Run) -> str:
    if bugs := bugs_to_act_on(run):
        statuses = [bug.status for bug in bugs]
        split = ", ".join(f"{statuses.count(status)} {status}" for status in ("new", "known") if status in statuses)
        return joined(": ", (f"{count(len(bugs), 'bug')} {'needs' if len(bugs) == 1 else 'need'} action", split)) + "."
    if verdict_of(run) == "inconclusive":
        return "No bug needs action, but this is no pass: lockfuzz is in doubt."
    accepted, limits = len(_causes(run, "accepted")), _causes(run, "limit")
    parts = [count(accepted, "accepted bug")] if accepted else []
    if limits:
        new = sum(finding.status == "new" and not finding.accepted for finding in limits)
        parts.append(count(len(limits), "limit") + (f" ({new} new)" if new else ""))
    return f"Nothing needs action: the run shows only {' and '.join(parts)}." if parts else "Nothing needs action."
