"""Checks that workers repeat themselves, and that no schedule inside the bounds of a pass shows anything new."""

import os

import pytest
from claims import learn_from, measure
from helpers import acquire, check, check_floor, keys, lock, step
from requirements import needs_redis

from lockfuzz.data.constants import O_PATH
from lockfuzz.data.exchange import OK, Answer, Request, Status
from lockfuzz.data.history import Action, Point
from lockfuzz.data.target import Traits
from lockfuzz.oracle.state import Sight
from lockfuzz.strategies.explorer import model
from lockfuzz.strategies.explorer.learn import Knowledge
from lockfuzz.strategies.explorer.renaming import Vocabulary
from lockfuzz.strategies.explorer.steps import Mode, Phase
from lockfuzz.strategies.explorer.turns import Item, RealStep, Run, Turn

slow = pytest.mark.slow


def assert_predicted(outcome):
    assert outcome.result.passed, str(outcome.result)
    assert outcome.steps > 2 * outcome.schedules > 0
    assert outcome.breaks + outcome.surprises == []
    assert not outcome.wrong_answers


@pytest.mark.parametrize(
    "target",
    [
        "lease",
        *(
            pytest.param(each, marks=slow)
            for each in (
                "fenced-lease",
                lock("repeating:Signed"),
                lock("awkward:Blocking"),
                lock("twins:RecordLock"),
                lock("renewing:Renews"),
                lock("repeating:SignedWithAHash"),
                lock("repeating:SignedFromTheDevice"),
                lock("repeating:InSQLite"),
            )
        ),
    ],
    ids=lambda target: target.rpartition(":")[2],
)
def test_one_tree_predicts_every_worker(target):
    outcome = measure(target, 30, is_brief=True, no_promise="crash" if "Signed" in target else None)
    assert_predicted(outcome)
    assert outcome.are_alike


@pytest.mark.parametrize("name", ["PacksItsPid", "PacksItsPidAsJavaDoes"])
def test_a_binary_pid_leaves_the_state_in_the_model(name):
    outcome = measure(lock(f"repeating:{name}"), 10, is_brief=True, hazards="pause")
    assert_predicted(outcome)
    assert (outcome.cost, outcome.are_alike) == ("USUAL", True)


@slow
def test_a_shell_that_hands_a_descriptor_to_its_children_is_predicted():
    assert_predicted(measure(None, 15, is_brief=True, command="exec 9>{path}; flock -n 9 && echo $$ >&9 && {hold}"))


@slow
def test_a_child_that_outlives_a_killed_driver_is_not_mispredicted():
    answer = "case $call in acquire) flock -n 9 && echo yes || echo no;; *) flock -u 9; echo yes;; esac"
    driver = f"exec 9>{{path}}; echo {{}}; while read call rest; do {answer}; done"
    assert_predicted(measure(None, 15, is_brief=True, driver=driver))


@slow
def test_workers_that_act_on_their_random_numbers_are_told_apart():
    outcome = measure(lock("repeating:BacksOff"), 15, is_brief=True)
    assert_predicted(outcome)
    assert not outcome.are_alike


def test_a_process_that_differs_by_itself_is_named_in_the_verdict():
    said = "did not always do the same"
    assert said in str(check_floor(lock("repeating:DiffersByItself"), hazards="pause"))
    assert said not in str(check_floor(lock("repeating:Flocked"), hazards="pause"))


def test_tokens_repeat_between_runs_and_differ_between_workers_unless_a_fork_copies_them():
    schedule = acquire("A"), acquire("B"), step("fork", "B", child="C"), acquire("C")

    def tokens(trace):
        opened = (entry.request.path for entry in trace.entries if entry.request.name == "utime")
        return [os.path.basename(path).split(".") for path in opened]

    first, second = map(tokens, learn_from(lock("repeating:TellsItsToken"), schedule, schedule))
    assert first == second
    made, drawn = zip(*first, strict=True)
    assert made[0] != made[1] == made[2]
    assert len(set(drawn)) == 3


def test_large_contents_are_told_apart_by_their_digests():
    [trace] = learn_from(lock("repeating:WritesMuch"), (acquire("A"), acquire("B")))
    first, second = (entry.request for entry in trace.entries if entry.request.name == "write")
    assert first != second
    assert first.is_opaque
    assert trace.size < 10**5


@needs_redis
@slow
def test_what_a_server_answers_is_remembered():
    outcome = measure(lock("kept:Key"), 30, is_brief=True)
    assert_predicted(outcome)
    assert outcome.cost == "HIDDEN"


def test_a_break_that_needs_a_clock_to_stand_still_is_no_alarm():
    result = check_floor(lock("repeating:SignsWithTheTime"), hazards="pause", schedules=10)
    assert (result.verdict, result.findings, result.unconfirmed) == ("passed", (), ())


def test_a_bug_that_needs_a_clock_to_tick_is_found():
    assert ("one-holder",) in keys(check(lock("repeating:StealsOnceTimeHasMoved"), hazards="pause", until_bug=True))


def test_the_floor_has_a_bug_that_a_still_clock_would_hide():
    result = check(lock("repeating:OldestTicketWins"), hazards="pause", schedules=1, until_bug=True)
    assert ("one-holder", "pause") in keys(result)


@pytest.mark.parametrize("name", ["WritesNoise", "WritesItsUptime", "OpensBesideAChild"])
@pytest.mark.slow
def test_a_lock_that_cannot_be_renamed_or_followed_is_no_trouble(name):
    outcome = measure(lock(f"repeating:{name}"), 0, is_brief=True, hazards="pause")
    assert outcome.result.passed, str(outcome.result)
    assert not outcome.wrong_answers
    assert not outcome.result.notes or name == "OpensBesideAChild"


def test_a_path_from_a_folder_that_has_been_replaced_is_not_guessed():
    looking = Action("acquire", "B", pause=Point("access", 1))
    start, end = (acquire("A"), looking), (step("resume", "B"), step("release", "A"))
    runs = learn_from(lock("repeating:LooksThroughAFolder"), start + end, (*start, end[1], acquire("A"), end[0]))
    assert [(each.is_modelled, each.wrong_answers) for each in runs] == [(True, set()), (False, set())]


FOLDER, BEGIN = Status(0o40700, 0, 0, 0, 0, 0), Request("begin", data="12345")


def run_of(request, answer):
    """Returns a run of one worker that makes this request in an empty sandbox, and gets this answer."""
    birth, call = ([Item(each, 0, said), Item(Request("rest"), 0)] for each, said in ((BEGIN, OK), (request, answer)))
    turns = {Phase.BIRTH: [Turn("A", "", 0, birth)], Phase.OWN: [Turn("A", "", 0, call)]}
    first = RealStep(acquire("A"), turns, dict.fromkeys(Phase, 0), {"A": 1}, Sight())
    return Run(Mode(), {"/box": (FOLDER, "")}, 0, steps=[first])


def test_an_answer_that_the_model_would_not_give_is_noticed():
    knowledge, removal = Knowledge(Traits()), Request("unlink", "/box/missing")
    assert knowledge.add(run_of(removal, Answer("ENOENT"))).at.store.shared
    assert not knowledge.tree.wrong_answers
    assert not knowledge.add(run_of(removal, OK)).at.store.shared
    assert knowledge.tree.wrong_answers == {"unlink"}


@pytest.mark.parametrize("is_a_driver", [False, True])
def test_threads_that_race_at_a_signal_do_not_set_a_drivers_workers_apart(is_a_driver):
    knowledge = Knowledge(Traits(is_a_driver=is_a_driver))
    for seed, name in enumerate(("first", "second")):
        run = run_of(Request("unlink", "/box/missing"), Answer("ENOENT"))
        turn = Turn("A", "", 0, [Item(Request("mkdir", f"/box/{name}"), 0), Item(Request("rest"), 0)])
        signal = RealStep(step("crash", "A", how="SIGTERM"), {Phase.OWN: [turn]}, dict.fromkeys(Phase, 0), {}, Sight())
        run.steps = [run.steps[0]._replace(seeds={"A": seed}), signal]
        knowledge.add(run)
    assert knowledge.tree.are_alike == knowledge.tree.varies == is_a_driver


def test_a_run_in_which_pids_gain_a_digit_is_learned_in_finite_time():
    def born(name, pid):
        rest = Item(Request("rest"), 0)
        birth = Turn(name, "", 0, [Item(Request("begin", data=pid), 0), rest])
        turns = {Phase.BIRTH: [birth], Phase.OWN: [Turn(name, "", 0, [rest])]}
        return RealStep(acquire(name), turns, dict.fromkeys(Phase, 0), {name: 1}, Sight())

    knowledge = Knowledge(Traits())
    knowledge.tree.vocabulary = Vocabulary(has_pids=True)
    assert knowledge.add(Run(Mode(), None, 0, steps=[born("A", "9999"), born("B", "10000")])).done == 2


@pytest.mark.parametrize(
    "request_",
    [
        Request("setxattr", "/box"),
        Request("stat", "/elsewhere"),
        Request("stat", "/box/../elsewhere"),
        Request("read", handle=7, size=1),
        Request("kill", data="1"),
        Request("mkdir", "/box/new", is_opaque=True),
    ],
    ids=lambda each: f"{each.name} {each.path}",
)
def test_the_model_does_not_guess(request_):
    with pytest.raises(model.Opaque):
        model.step(model.start({"/box": (FOLDER, "")}, 0), 1, request_)


def test_a_process_can_die_with_a_descriptor_that_only_names_a_path():
    state = model.start({"/box": (FOLDER, "")}, 0)
    for request in (BEGIN, Request("open", "/box", handle=0, flags=O_PATH), Request("exit")):
        _, state = model.step(state, 1, request)
    assert not state.open_files


def test_a_step_of_the_model_leaves_its_state_as_it_was():
    empty, creation = model.start({"/box": (FOLDER, "")}, 0), Request("mkdir", "/box/new", mode=0o700)
    answer, after = model.step(empty, 1, creation)
    assert (answer, model.step(after, 1, creation)[0].error) == (OK, "EEXIST")
    assert model.step(empty, 1, creation) == (answer, after)
