"""Must I act? A run's answer, in one sentence."""

from lockfuzz.data.finding import Finding
from lockfuzz.data.results import Run
from lockfuzz.data.verdict import verdict_of
from lockfuzz.data.words import count


def bugs_to_act_on(run: Run) -> list[Finding]:
    return [finding for result in run.targets for finding in result.findings if finding.fails]


def headline(run: Run) -> str:
    if bugs := bugs_to_act_on(run):
        return f"{count(len(bugs), 'bug')} {'needs' if len(bugs) == 1 else 'need'} action."
    if verdict_of(run) == "inconclusive":
        return "No bug needs action, but this is no pass: lockfuzz is in doubt."
    accepted = sum(len(result.bugs) for result in run.targets)
    limits = [finding for result in run.targets for finding in result.limits]
    parts = [count(accepted, "accepted bug")] if accepted else []
    if limits:
        new = sum(finding.status == "new" and not finding.accepted for finding in limits)
        parts.append(count(len(limits), "limit") + (f" ({new} new)" if new else ""))
    return f"Nothing needs action: the run shows only {' and '.join(parts)}." if parts else "Nothing needs action."
