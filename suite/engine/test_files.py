"""Tests the reading of finding files and of the configuration, including damaged and mistyped ones."""

import json
from importlib import resources

import pytest
from helpers import SUITE
from hypothesis import given, settings
from hypothesis import strategies as st

from lockfuzz import UsageError
from lockfuzz.config.options import Options
from lockfuzz.config.planning import plan_check, plan_replay
from lockfuzz.config.pyproject import read_config
from lockfuzz.data.codec import MOST_BYTES
from lockfuzz.report.files import finding_data, parse_finding, read_finding, read_run, summary_data
from lockfuzz.report.markdown import finding_markdown
from lockfuzz.report.memory import recall
from lockfuzz.report.timeline import finding_html

FORMAT_1 = SUITE / "formats" / "1"
[RUN] = FORMAT_1.glob("2*")
FINDING = RUN / "findings" / "broken-one-holder-one-holder-pause.json"
DATA = json.loads(FINDING.read_text())
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=5), inner, max_size=3),
    max_leaves=5,
)


def test_files_of_format_1_are_read_without_loss():
    run = read_run(RUN)
    assert summary_data(run) == json.loads((RUN / "summary.json").read_text())
    assert finding_data(read_finding(FINDING)) == DATA
    assert recall(FORMAT_1, 0, with_examples=True).examples["broken-one-holder"]
    assert len(read_config(FORMAT_1 / "pyproject.toml").targets) == 3


@pytest.mark.parametrize(("name", "path"), [("finding", FINDING), ("summary", RUN / "summary.json")])
def test_the_schemas_describe_the_files(name, path):
    jsonschema = pytest.importorskip("jsonschema")
    schema = json.loads(resources.files("lockfuzz.report").joinpath(f"{name}.schema.json").read_text())
    data = json.loads(path.read_text())
    jsonschema.validate(data, schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({**data, "format": "one"}, schema)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_byte_order_mark_and_crlf_change_no_finding(encoding, tmp_path):
    (tmp_path / "copy.json").write_text(FINDING.read_text(), encoding=encoding, newline="\r\n")
    assert read_finding(tmp_path / "copy.json") == read_finding(FINDING)


def test_a_configuration_is_utf_8_with_or_without_a_byte_order_mark(tmp_path):
    source, copy = FORMAT_1 / "pyproject.toml", tmp_path / "pyproject.toml"
    copy.write_text(source.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert read_config(copy).targets == read_config(source).targets
    copy.write_text(source.read_text(), encoding="utf-16")
    with pytest.raises(UsageError, match="Save it as UTF-8"):
        read_config(copy)


def changed(**fields):
    """Returns the JSON text of the stored finding, with some fields replaced."""
    return json.dumps(DATA | fields)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "not valid JSON"),
        ("[]", "no format number"),
        ("[" * 100_000, "nested more than"),
        (changed(extra=json.loads("[" * 30 + "]" * 30)), "nested more than"),
        (" " * (MOST_BYTES + 1), "larger than 8 MB"),
        (changed(format=2), "Upgrade lockfuzz"),
        (changed(invariant="one-holdr"), "Did you mean 'one-holder'"),
        (changed(schedule=[]), "from 1 to 1000 steps"),
        (
            changed(schedule=[{"kind": "acquire", "worker": 1}]),
            r"Expected `str`, got `int` - at `schedule\[0\].worker`",
        ),
        (changed(schedule=[{"kind": "eval"}]), "step 1: unknown action 'eval'"),
        (changed(schedule=[{"kind": "unlink", "file": "../../precious"}]), "outside the sandbox"),
        (changed(schedule=[{"kind": "acquire", "worker": "A", "resource": "/etc/passwd"}]), "unknown resource"),
    ],
    ids=range(12),
)
def test_a_bad_finding_is_refused_with_its_cause(text, words, tmp_path):
    (tmp_path / "bad.json").write_text(text)
    with pytest.raises(UsageError, match=words):
        read_finding(tmp_path / "bad.json")


@settings(derandomize=True, database=None, deadline=None, max_examples=150)
@given(st.data(), JSON)
def test_a_damaged_finding_is_refused_or_can_be_shown(data, value):
    damaged = part = json.loads(FINDING.read_text())
    while True:
        key = data.draw(st.sampled_from(list(part) if isinstance(part, dict) else range(len(part))))
        if not (isinstance(part[key], dict | list) and part[key] and data.draw(st.integers(0, 3))):
            break
        part = part[key]
    # Most values have the wrong type, and only one of the right type gets as far as being shown.
    keeps_its_type = isinstance(part[key], str | int) and data.draw(st.booleans())
    part[key] = data.draw(st.from_type(type(part[key]))) if keeps_its_type else value
    try:
        finding = parse_finding(damaged, "it")
    except UsageError as error:
        assert str(error).startswith("it is not a valid finding")
    else:
        assert finding.invariant in finding_markdown(finding)
        assert finding.invariant in finding_html(finding)


@pytest.mark.parametrize("flags", [["--command", "touch {path}.owned; {hold}"], ["--call", "__import__('os').abort()"]])
def test_replay_takes_no_code_from_a_finding(flags):
    with pytest.raises(UsageError, match=flags[0]):
        plan_replay(
            parse_finding(DATA | {"flags": flags}, "it"), None, Options(), read_config(FORMAT_1 / "pyproject.toml")
        )


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("budgte = 5", "Did you mean 'budget'"),
        ("budget = '5'", "number of seconds"),
        ("promises = ['frok']", "Did you mean 'fork'"),
        ("targets = [{target = 'a', command = 'b'}]", "exactly one of the keys"),
        ("accepted = [{invariant = 'one-holder', hazards = []}]", "no reason"),
        ("accepted = [{invariant = 'frees', hazards = [], reason = 'x'}]", "Did you mean 'frees-up'"),
        ("budget = ", "line 2"),
    ],
)
def test_bad_configuration_is_refused_with_its_cause(text, words, tmp_path):
    (tmp_path / "pyproject.toml").write_text(f"[tool.lockfuzz]\n{text}\n")
    with pytest.raises(UsageError, match=words):
        read_config(tmp_path / "pyproject.toml")


def test_flags_override_a_targets_entry_which_overrides_the_top_level_table():
    config = read_config(FORMAT_1 / "pyproject.toml")
    plain, own = (plan_check(name, Options(), config).settings for name in ("flock", "lease"))
    flagged = plan_check("lease", Options(budget=1, no_promise=frozenset(["fork"])), config).settings
    assert (plain.budget, own.budget, flagged.budget) == (20, 5, 1)
    assert (plain.promise, own.promise, flagged.promise) == ({"fork"}, {"fork", "alias"}, {"alias"})
    assert (len(plain.accepted), len(own.accepted)) == (1, 2)


@pytest.mark.parametrize("table", ["tool.LockFuzz", "Tool.lockfuzz", "tool.lock-fuzz"])
def test_a_miscased_table_is_refused(table, tmp_path):
    (tmp_path / "pyproject.toml").write_text(f"[{table}]\npromises = ['fork']\n")
    with pytest.raises(UsageError, match=r"Write \[tool\.lockfuzz\]"):
        read_config(tmp_path / "pyproject.toml")


def test_a_miscased_key_is_refused_and_a_users_own_is_not():
    with pytest.raises(UsageError, match=r"schedule\[0\] has the key 'PAUSE'. Write 'pause'"):
        parse_finding(DATA | {"schedule": [{"kind": "acquire", "worker": "A", "PAUSE": {"syscall": "open"}}]}, "it")
    with pytest.raises(UsageError, match="Write 'lease_seconds'"):
        parse_finding(DATA | {"Lease-Seconds": 30}, "it")
    own = {"ticket": "OPS-7", "Status": "open", "Target": "the uploader", "place": ["rack", 4]}
    assert parse_finding(DATA | own, "it") == parse_finding(DATA, "it")
