"""Tests each report format by writing it from a stored run."""

import json
import os
import re
import subprocess
import sys
from dataclasses import replace
from html import unescape
from xml.etree import ElementTree

import pytest
from helpers import SUITE, cli, lock
from requirements import needs_program

from lockfuzz.cli.terminal import show_result
from lockfuzz.data.finding import finding_text, timeline
from lockfuzz.data.history import File
from lockfuzz.data.results import Claim
from lockfuzz.data.verdict import with_verdict
from lockfuzz.report.files import read_finding, read_run, slug
from lockfuzz.report.folder import RunFolder
from lockfuzz.report.junit import junit_xml
from lockfuzz.report.markdown import run_markdown
from lockfuzz.report.matrix import cell
from lockfuzz.report.page import page_html

RUN = read_run(next(SUITE.glob("formats/1/2*")))
HOSTILE = '<img src=x onerror="alert(1)">]]>&|```\x1b[31m\x00\udcff' + "w" * 200


def hostile_run():
    """Returns the stored run with one more target, whose texts are full of markup and control characters."""
    result = RUN.targets[0]
    finding = result.findings[0]
    history = tuple(
        replace(event, files=tuple(replace(file, name=HOSTILE) for file in event.files)) for event in finding.history
    )
    finding = replace(finding, target=HOSTILE, message=HOSTILE, labels=(HOSTILE,) * len(history), history=history)
    hostile = replace(
        result, target=HOSTILE, subject=replace(result.subject, learned=HOSTILE), notes=(HOSTILE,), findings=(finding,)
    )
    return replace(RUN, targets=(*RUN.targets, hostile))


def test_a_finding_reads_as_a_table():
    finding = read_finding(SUITE.parent / "reports" / "example.json")
    assert finding_text(finding, "reports/example.json").splitlines() == [
        "LIMIT  one-holder  lease  (needs: unlink)",
        "A and B hold app.db at once.",
        "",
        "     A                    B                    outside",
        "  1  acquire -> held",
        "  2                                            unlink app.db.backend-lease",
        "  3                       acquire -> held",
        "",
        "  Why: A's acquire locks app.db.backend-lease and succeeds. Something outside the lock deletes"
        " app.db.backend-lease. B's",
        "       acquire creates app.db.backend-lease, locks it, which is not the file that A has locked, and succeeds.",
        "         step 1, A: flock  targets/lease.py:82  fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)",
        "         step 3, B: open   targets/lease.py:69"
        "  descriptor = os.open(path + SUFFIX, os.O_RDWR | os.O_CREAT, 0o644)",
        "         step 3, B: flock  targets/lease.py:82  fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)",
        "  A has a lock on inode #2 (deleted), B on inode #4.",
        "  Fix: keep other programs from deleting the lock's file, or lock a folder that cannot be deleted.",
        "",
        "  lockfuzz replay reports/example.json",
    ]


def test_junit_has_a_failure_for_each_bug_and_escapes_markup():
    root = ElementTree.fromstring(junit_xml(hostile_run()).encode())
    bugs = sum(len(result.bugs) for result in hostile_run().targets)
    assert int(root.get("failures")) == len(root.findall(".//failure")) == bugs > 0
    assert "skipped" not in root.attrib
    assert root[-1].get("name").startswith('<img src=x onerror="alert(1)">]]>&')


def test_markdown_escapes_markup_and_control_characters():
    text = run_markdown(hostile_run())
    outside_code = re.sub(r"(?ms)^(`{3,})\w+\n.*?^\1$", "", text)
    assert r"\<img" in outside_code
    assert not re.search(r"(?<!\\)<img|\x1b|\x00", outside_code)
    table_rows = [line for line in text.splitlines() if line.startswith("|")]
    column_counts = {len(re.findall(r"(?<!\\)\|", row)) for row in table_rows}
    assert len(column_counts) == 1


def test_targets_never_share_a_file_name():
    names = ["a/b.py:L", "a-b.py:L", "../x", "", HOSTILE]
    assert len({slug(name) for name in names}) == len(names)
    assert all(re.fullmatch(r"[\w-]{1,70}", slug(name)) for name in names)


def text_of(html):
    return unescape(re.sub(r"<[^>]+>", " ", html.partition("</style>")[2]))


def with_findings(change):
    """Returns the stored run with `change` applied to each finding, and with the verdicts worked out again."""
    results = (replace(each, findings=tuple(map(change, each.findings))) for each in RUN.targets)
    return replace(RUN, targets=tuple(map(with_verdict, results)))


def test_the_page_opens_with_what_needs_action():
    header = page_html(RUN).partition("</header>")[0]
    assert "<h1>1 bug needs action: 1 new.</h1>" in header
    assert "broken-one-holder: one-holder (needs: pause)" in header


def test_an_accepted_bug_is_neither_red_nor_new():
    page = page_html(with_findings(lambda each: replace(each, accepted="We know.", status="new")))
    assert "<h1>Nothing needs action: the run shows only 1 accepted bug and 2 limits.</h1>" in page
    assert re.findall(r'class="(?:badge )?(bug|accepted|mark)"', page) == ["accepted", "accepted"]


PASSED = replace(
    RUN.targets[0],
    verdict="passed",
    subject=replace(RUN.targets[0].subject, version="0.20"),
    findings=(),
    promises=("clock", "crash", "pause"),
    tried={"none": 7, "pause": 90, "crash": 20, "fork": 3},
    not_tried={"errno": "it rained"},
    claims=(Claim(steps=7, pauses=2, faults=1, hazards=("crash", "pause")),),
)


def page_of(*results):
    return page_html(replace(RUN, targets=results))


def cells_of(page):
    """Maps each column of the matrix to the text of its first cell."""
    head, body = re.search(r"<thead>(.*?)</thead><tbody>(.*?)</tr>", page).groups()
    names, cells = (re.findall(r"<t[hd].*?</t[hd]>", part) for part in (head, body))
    words = [" ".join(text_of(f"</style>{each}").split()) for each in (*names, *cells)]
    return dict(zip(words[: len(names)], words[len(names) :], strict=True))


def test_a_matrix_cell_has_the_bounds_that_are_complete_or_the_reason_it_was_not_tried():
    assert cells_of(page_of(PASSED)) == {
        "Target": "broken-one-holder version 0.20 passed",
        "none": "✓ held 7 steps",
        "crash": "✓ held 7 steps 2 pauses 1 fault",
        "pause": "✓ held 7 steps 2 pauses",
        "clock": "· not asked for",
        "errno": "? not tried 1",
        "fork": "~ sampled",
    }
    assert "Not tried, because it rained." in text_of(page_of(PASSED))


def test_a_section_names_the_hazards_that_were_never_tried_with_the_promised_ones_first():
    untried = re.search(r"Never tried on this target: (.*?)\.<", page_of(PASSED))[1].split(", ")
    assert untried[0] == "clock (promised)"
    assert {"errno", "unlink"} <= set(untried)
    assert not {"pause", "fork"} & set(untried)


def test_an_inconclusive_target_has_no_green_cell():
    assert 'class="held"' in page_of(PASSED)
    page = page_of(replace(PASSED, verdict="inconclusive", doubts=("It maps a file.",)))
    assert 'class="held"' not in page
    assert cells_of(page)["pause"] == "! in doubt 7 steps 2 pauses"


@pytest.mark.parametrize("status", ["new", "known"])
def test_the_matrix_tells_a_new_limit_from_a_known_one(status):
    page = page_html(with_findings(lambda each: replace(each, status=status)))
    assert cells_of(page)["unlink"].endswith(f"limit one-holder {status}")


def test_the_legend_explains_may_hold():
    assert "It only may hold once its lease has run out" in text_of(page_of(PASSED))


def test_every_section_and_finding_has_a_way_back_and_every_replay_command_is_a_tab_stop():
    page = page_of(PASSED, *RUN.targets[1:])
    parts = re.split(r'<section id="target-|<article', page)[1:]
    assert len(parts) > 2
    assert all('href="#matrix"' in part for part in parts)
    assert page.count('class="command"') == page.count('<pre tabindex="0" class="command"') > 0


def test_a_finding_with_the_cause_of_a_worse_one_is_folded_under_it():
    bug = replace(RUN.targets[0].bugs[0], causes=("acquire looks at x",))
    page = page_of(replace(RUN.targets[0], findings=(replace(bug, invariant="clean-calls"), bug)))
    assert "<h1>1 bug needs action" in page
    assert re.search(r'one-holder.*</article><details class="symptom"><summary>Same cause: clean-calls', page)


def real_page(folder, *arguments):
    cli(folder, *arguments)
    page = (folder / "reports/latest/index.html").read_text()
    assert set(re.findall(r'href="#(.*?)"', page)) <= set(re.findall(r'id="(.*?)"', page))
    return page


@pytest.mark.slow
def test_the_page_of_a_real_race(tmp_path):
    page = real_page(tmp_path, "race", lock("distractions:build_with_a_log"), "--until-bug", "--jobs", 1)
    assert "serializable" in cells_of(page)["pause"]
    assert all(words in text_of(page) for words in ("Side by side: ", "A, then B: ", "so what A saw is out of date"))


@pytest.mark.slow
def test_the_page_of_a_driver(tmp_path):
    driver = f"{sys.executable} -S {SUITE}/locks/driver.py Waits {{path}}"
    page = real_page(tmp_path, "check", "--driver", driver, "--hazards", "unlink", "--schedules", 10, "--jobs", 1)
    assert "limit one-holder" in cells_of(page)["unlink"]
    assert "--driver" in re.search(r'class="command">(.*?)<', page)[1]


@pytest.mark.slow
def test_the_page_of_merged_shards_says_which_one_is_missing(tmp_path):
    for shard in "12":
        cli(
            tmp_path,
            "check",
            "flock",
            "--hazards",
            "pause",
            "--schedules",
            0,
            "--jobs",
            1,
            "--shard",
            f"{shard}/3",
            "--reports",
            shard,
        )
    page = real_page(tmp_path, "merge", "1", "2")
    assert all(words in text_of(page) for words in ("shards 1/3, 2/3", "Shard 3/3 is missing."))
    assert cells_of(page)["pause"].startswith("! in doubt")


@pytest.mark.parametrize("width", [40, 80])
def test_a_timeline_fits_its_width_and_loses_no_word(width):
    finding = read_finding(SUITE.parent / "reports" / "example.json")
    narrow, wide = timeline(finding, width=width), timeline(finding, width=200)
    assert max(map(len, narrow.splitlines())) <= width < max(map(len, wide.splitlines())) + 10
    assert sorted("".join(narrow.split())) == sorted("".join(wide.split()))


def test_the_page_shows_every_file_of_a_history():
    files = tuple(File(f"file-{number}", number) for number in range(1, 10))
    run = with_findings(lambda each: replace(each, history=tuple(replace(e, files=files) for e in each.history)))
    assert "file-9" in page_html(run)


def test_a_replay_command_works_in_a_downloaded_copy(tmp_path):
    folder = RunFolder(tmp_path / "reports", RUN)
    folder.finish()
    copy = folder.path.rename(tmp_path / "downloaded")
    command = re.search(r'class="command">lockfuzz (.*?)<', (copy / "index.html").read_text())[1]
    assert cli(copy, *command.split()).returncode == 1


# This page loads the report in a narrow frame and a wide one, and replaces its own body with measurements of both.
PROBE = """<script>onload = async () => {
  const seen = {};
  for (const frame of document.querySelectorAll("iframe")) {
    const page = frame.contentDocument, all = (selector) => [...page.querySelectorAll(selector)];
    const cell = page.querySelector(".matrix .bug a");
    const finding = page.getElementById(cell.getAttribute("href").slice(1));
    const box = page.querySelector(".tall");
    box.style.maxHeight = "90px";
    box.scrollTop = 999;
    seen[frame.width] = {
      heading: page.querySelector(".matrix thead th").getBoundingClientRect().top - box.getBoundingClientRect().top,
      cutOff: all(".worker").filter((cell) => cell.getBoundingClientRect().right > frame.width).length,
      clipped: all(".matrix tbody th").filter((name) => name.scrollWidth > name.clientWidth).length,
      covered: all(".matrix td a").filter((link) => {
        link.focus();
        const name = link.closest("tr").firstChild.getBoundingClientRect();
        return link.getBoundingClientRect().left < name.right;
      }).length,
      fits: page.documentElement.scrollWidth <= frame.width,
      foreign: all("img, script").length,
      requests: frame.contentWindow.performance.getEntriesByType("resource").length,
      deadLinks: all("a").filter((a) => !page.getElementById(a.getAttribute("href").slice(1))).length,
      cell: cell.innerText,
      overlapping: finding.querySelectorAll(".overlap").length,
      paper: getComputedStyle(page.body).backgroundColor,
    };
  }
  document.body.innerText = JSON.stringify(seen);
}</script><iframe width=380 src=index.html></iframe><iframe width=1300 src=index.html></iframe>"""


@needs_program("chromium")
@pytest.mark.parametrize(
    ("scheme", "paper"), [(1, "rgb(255, 255, 255)"), (0, "rgb(17, 21, 26)")], ids=["light", "dark"]
)
@pytest.mark.slow
def test_the_page_fits_a_narrow_and_a_wide_browser_and_loads_nothing_else(scheme, paper, tmp_path):
    (tmp_path / "index.html").write_text(page_html(hostile_run()))
    (tmp_path / "probe.html").write_text(PROBE)
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags += f" disable-sync allow-file-access-from-files dump-dom blink-settings=preferredColorScheme={scheme}"
    # Chromium's own sandbox works neither for root nor on the runners of GitHub Actions.
    if os.geteuid() == 0 or os.environ.get("GITHUB_ACTIONS"):
        flags += " no-sandbox"
    command = ["chromium", *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={tmp_path}/profile"]
    dump = subprocess.run([*command, (tmp_path / "probe.html").as_uri()], capture_output=True, text=True, check=True)
    seen = json.loads(unescape(re.search(r"<body>(.*)</body>", dump.stdout)[1]))
    wanted = {"fits": True, "foreign": 0, "requests": 0, "deadLinks": 0, "overlapping": 2, "paper": paper}
    assert seen == dict.fromkeys(
        ["380", "1300"],
        wanted | {"heading": 0, "cutOff": 0, "clipped": 0, "covered": 0, "cell": "✕ bug\none-holder\nNEW"},
    )


def nightly_run():
    """Returns a run with a clean target, and a second one that has new, known and fixed findings."""
    result = RUN.targets[0]
    bug = result.bugs[0]
    findings = (
        replace(bug, invariant="clean-calls", status="known", message="It raises Error: first line\nsecond line"),
        replace(bug, status="known", place="acquire paused before flock"),
        replace(bug, status="new", place="release paused before unlink", nth=2),
    )
    clean = with_verdict(replace(result, target="clean", findings=(), inapplicable=("disconnect",)))
    broken = replace(result, findings=findings, fixed=("frees-up (needs: crash)",), tried={"disconnect": 5, "fork": 5})
    return replace(RUN, targets=(clean, broken))


def test_the_header_tells_new_bugs_from_known_and_fixed_ones():
    header = text_of(page_html(nightly_run()).partition("</header>")[0])
    assert "3 bugs need action: 1 new, 2 known. 1 earlier finding is fixed." in header
    assert header.index("release paused before unlink") < header.index("acquire paused before flock")
    assert "Fixed in broken-one-holder: frees-up (needs: crash)" in header


def test_the_matrix_puts_findings_first_and_hides_no_invariant():
    first_row, second_row = re.search(r"<tbody>(.*?)</tbody>", page_html(nightly_run()))[1].split("</tr>")[:2]
    assert re.findall(r'class="invariant">(.*?)<', first_row) == ["one-holder (2)", "clean-calls"]
    assert ">clean<" in second_row


def test_a_cell_says_whether_a_hazard_was_left_out_or_does_not_apply():
    clean = nightly_run().targets[0]
    assert cell(clean, "disconnect").word == "does not apply"
    assert cell(clean, "fork").word == "not asked for"


@pytest.mark.parametrize("render", [page_html, run_markdown])
def test_a_report_explains_its_invariants_and_shows_a_line_break_as_a_space(render):
    text = render(nightly_run())
    assert "The invariant one-holder says that a resource has at most one holder" in text
    assert "first line second line" in text


def test_the_markdown_table_has_six_columns_however_many_hazards_there_are():
    rows = [line for line in run_markdown(nightly_run()).splitlines() if line.startswith("|")]
    assert [row.count("|") for row in rows] == [7] * 4
    assert "one-holder (needs: pause) **new**" in rows[2]


def test_every_brace_of_the_style_sheet_has_its_pair():
    style = re.search(r"(?s)<style>(.*)</style>", page_html(RUN))[1]
    assert style.count("{") == style.count("}")


@pytest.mark.parametrize(("verbose", "timelines"), [(False, 2), (True, 4)])
def test_the_terminal_shows_bugs_and_the_shortest_limit_in_full(verbose, timelines, tmp_path, capsys):
    result = RUN.targets[0]
    bug, limit = result.bugs[0], result.limits[0]
    longer = [replace(bug, kind="limit", hazards=(hazard, "pause")) for hazard in ("errno", "fork")]
    show_result(replace(result, findings=(bug, *longer, limit)), RunFolder(tmp_path, RUN), verbose=verbose)
    output = capsys.readouterr().out
    assert output.count("LIMIT  ") == 3
    assert output.count("lockfuzz replay ") == timelines
    assert "unlink app.db.lock" in output
