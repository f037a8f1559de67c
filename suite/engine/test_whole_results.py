"""Tests that a race compares whole results, and that masking, cutting and quoting only change what is shown."""

import re
import subprocess
import sys
import threading
from decimal import Decimal
from pathlib import Path

import pytest
from helpers import cli, kill, lock, run_briefly, run_schedule, step

import lockfuzz
from lockfuzz.campaign.parallel import run_request
from lockfuzz.config.options import options_from
from lockfuzz.config.planning import plan_check
from lockfuzz.config.pyproject import Config
from lockfuzz.data.codec import to_text
from lockfuzz.data.finding import A_COMMAND
from lockfuzz.data.words import for_a_shell
from lockfuzz.oracle import noise
from lockfuzz.oracle.journal import SerialStep
from lockfuzz.oracle.orders import TooManyOrders
from lockfuzz.trial import serial
from lockfuzz.worker.results import Incomparable, canonical

LOOK = step("look")
LOST_UPDATE = step("work", "A", pause="rename"), step("work", "B"), step("resume", "A"), LOOK


def code(name):
    return lock(f"whole_results:{name}")


def run_race(operations, *schedule, observe, **options):
    return run_schedule(None, *schedule, race=list(map(code, operations.split())), observe=code(observe), **options)


def test_a_difference_in_a_secret_is_found_and_the_secret_is_not_shown():
    env = {"TOKEN_1": "first-hush", "TOKEN_2": "second-hush"}
    result = run_race("bump", *LOST_UPDATE, observe="as_a_secret", env=env)
    [finding] = result.findings
    assert finding.comparison[-1] == "Results that look equal here differ in a part that is masked."
    assert "hush" not in to_text(finding) + str(finding) + repr(result.history)


@pytest.mark.slow
@pytest.mark.parametrize("observe", ["after_a_long_text", "as_a_summary"])
def test_a_difference_beside_a_time_is_found_where_no_report_would_show_it(observe):
    assert run_race("bump", *LOST_UPDATE, observe=observe).broken == [("serializable", "pause")]
    harmless = step("work", "A", pause="stat"), *LOST_UPDATE[1:]
    assert run_race("bump", *harmless, observe=observe).broken == []


def test_noise_in_every_row_of_a_long_result_hides_no_other_change():
    def rows(changed, stamp):
        return f"returns {[(number, 'on' if number == changed else 'off', stamp) for number in range(400)]}"

    samples = rows(300, "Jan 9"), rows(300, "today")
    assert noise.fits(rows(300, "in a week"), samples)
    assert not noise.fits(rows(301, "today"), samples)


class Valued:
    def __init__(self, content):
        self.content = content

    def __eq__(self, other):
        return self.content == other.content

    def __hash__(self):
        return 0

    def __repr__(self):
        return "Valued()"


class Handle:
    def __init__(self, retries):
        self.retries, self.itself = retries, self


def test_an_object_is_compared_by_its_state_unless_it_is_an_operations_handle():
    assert canonical([Valued(Decimal(1)), Path("a")]) == "[Valued({'content': Decimal('1')}), PosixPath('a')]"
    assert canonical(Handle(1)) == canonical(Handle(2))
    assert canonical(Valued(Handle(1))) != canonical(Valued(Handle(2)))
    assert canonical(Handle(1), has_handles=False) == "Handle({'itself': <the same Handle>, 'retries': 1})"
    with pytest.raises(Incomparable, match="local"):
        canonical(Valued(threading.local()), has_handles=False)


def test_an_object_that_cannot_be_read_is_refused_whenever_it_turns_up():
    with pytest.raises(lockfuzz.UsageError, match=r"class Connection, whose contents .* Return plain values"):
        run_race("bump", step("work", "A"), step("work", "B"), LOOK, observe="a_connection_later")


def test_an_observer_that_returns_nothing_is_refused_unless_it_asserts():
    with pytest.raises(lockfuzz.UsageError, match="--observe returns None and prints nothing"):
        run_race("bump", LOOK, observe="nothing")
    assert run_race("bump", LOOK, observe="only_asserts").history[0].observed == ("raises nothing",)


def test_a_carriage_return_in_the_output_is_kept():
    [event] = run_schedule(None, LOOK, race="true", observe=r"printf 'a\r\n'").history
    assert event.observed == (r"prints 'a\r\n'",)


@pytest.mark.parametrize(
    "ending",
    [[step("resume", "A")], [step("resume", "A", pause="stat"), kill("A"), step("work", "A")]],
    ids=["finished", "killed"],
)
def test_a_leftover_folder_is_not_hidden_because_its_name_could_be_random(ending):
    schedule = step("work", "A", pause="mkdir"), step("work", "B", operation=1), *ending, LOOK
    result = run_race("take_an_order close_the_shop", *schedule, observe="listing", prepare=code("open_the_shop"))
    assert result.history[-1].observed == ("returns ['orders']",)
    assert [finding.invariant for finding in result.findings] == ["serializable"]


def test_a_temporary_folder_that_a_power_cut_brings_back_is_hidden():
    schedule = step("work", "A"), step("power-loss", undone=1), LOOK
    result = run_race("close_the_shop", *schedule, observe="listing")
    assert result.history[-1].observed[1:] == ("returns []",)
    assert result.broken == []


def test_another_name_of_a_temporary_file_is_not_hidden_with_it():
    schedule = step("work", "A", pause="unlink"), kill("A"), step("work", "A"), LOOK
    result = run_race("publish_by_link", *schedule, observe="listing")
    assert result.history[-1].observed[1:] == ("returns ['published']",)
    assert result.broken == []


@pytest.mark.slow
def test_a_listing_of_several_batches_is_sorted_as_a_whole():
    [event] = run_schedule(None, step("work", "A"), race=[code("lists_in_several_batches")]).history
    assert event.replies[0].result == "returns True"


def test_a_result_with_too_many_orders_is_neither_explained_nor_a_bug():
    """The operations ran one after another in one batch, and only the reverse order gives the result."""
    steps = [SerialStep(step("work", name), 1, n, n, ("returns None",), False, n) for n, name in enumerate("ABCDEF")]
    steps.append(SerialStep(LOOK, 2, 9, 9, ("FEDCBA",), False, 9))

    def run(actions, _):
        return ["returns None" if each.worker else "".join(one.worker for one in actions) for each in actions]

    with pytest.raises(TooManyOrders):
        serial.SerialRuns(run).explain(steps, 0, thorough=True)
    for each in steps[:-1]:
        each.began, each.ended = 0, 8
    assert not serial.SerialRuns(run).explain(steps, 0, thorough=False)


def _search_without_confirming(fixture, report, settings):
    def give_up(steps, seconds, *, thorough, is_fresh):
        if thorough:
            raise TooManyOrders
        return explain(steps, seconds, thorough=False)

    explain, fixture.executor.serial.explain = fixture.executor.serial.explain, give_up
    return run_briefly(fixture, report, settings)


@pytest.mark.slow
def test_a_race_with_too_many_orders_is_inconclusive():
    options = options_from(race=code("bump"), observe=code("count"), hazards="pause", schedules=0, budget=300)
    plan = plan_check(None, options, Config())
    result = run_request(_search_without_confirming, plan, plan.settings)
    assert (result.verdict, result.findings) == ("inconclusive", ())
    assert serial.UNDECIDED in result.doubts


def test_a_shell_reads_printed_words_as_they_were():
    words = ["a\nb", "tab\t\\n 100% 'it' \"$HOME\" `x` !1", "-\x1b7\udcff é", "plain", ""]
    line = for_a_shell(*words)
    assert line.isprintable()
    said = subprocess.check_output(["sh", "-c", f"printf '%s|' {line}"])
    assert said.decode(errors="surrogateescape").split("|")[:-1] == words


@pytest.mark.slow
def test_the_printed_replay_of_a_command_of_several_lines_breaks_again(tmp_path):
    arguments = "--command", "mkdir made || exit 3\nrmdir made\n", "--hazards", "pause", "--until-bug"
    done = cli(tmp_path, "race", *arguments, "--jobs", 1, "--budget", 300)
    [printed] = re.findall("lockfuzz replay .*", done.stdout)
    again = subprocess.run(f"{sys.executable} -m {printed}", shell=True, cwd=tmp_path, capture_output=True, text=True)
    assert "It breaks again" in again.stdout
    assert printed.partition(" --command ")[2] in (tmp_path / "reports/latest/summary.md").read_text()


def test_a_command_that_is_copied_with_its_mask_is_not_replayed():
    finding = {"format": 1, "target": "x", "invariant": "serializable", "schedule": [{"kind": "work", "worker": "A"}]}
    finding |= {"operations": [A_COMMAND], "flags": ["--command", "tool --key ***"]}
    with pytest.raises(lockfuzz.UsageError, match="Put the value back"):
        lockfuzz.replay(finding, command="tool --key ***")


LONG_COMPLAINT = "{ echo first line; seq 3000; echo ValueError: the cause; } >&2"


def test_a_long_complaint_keeps_its_first_and_last_lines():
    with pytest.raises(lockfuzz.UsageError, match=r"(?s)first line.*ValueError: the cause"):
        run_schedule(None, LOOK, race="true", observe=f"{LONG_COMPLAINT}; exit 1")
    with pytest.raises(lockfuzz.UsageError, match=r"(?s)first line.*ValueError: the cause"):
        run_schedule(None, command=f"{LONG_COMPLAINT}; exit 127; {{hold}}")
