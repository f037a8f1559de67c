"""Each report, written from a stored run."""

import json
import os
import re
import subprocess
from dataclasses import replace
from html import unescape
from xml.etree import ElementTree

import pytest
from helpers import SUITE
from requirements import needs_program

from lockfuzz.data.finding import finding_text
from lockfuzz.report.files import read_finding, read_run, slug
from lockfuzz.report.junit import junit_xml
from lockfuzz.report.markdown import run_markdown
from lockfuzz.report.page import page_html

RUN = read_run(next(SUITE.glob("formats/1/2*")))
HOSTILE = '<img src=x onerror="alert(1)">]]>&|```\x1b[31m\x00\udcff' + "w" * 200


def hostile_run():
    result = RUN.targets[0]
    finding = result.findings[0]
    history = tuple(
        replace(event, files=tuple(replace(file, name=HOSTILE) for file in event.files)) for event in finding.history
    )
    finding = replace(finding, target=HOSTILE, message=HOSTILE, labels=(HOSTILE,) * len(history), history=history)
    hostile = replace(result, target=HOSTILE, learned=HOSTILE, notes=(HOSTILE,), findings=(finding,))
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
        "  A has a lock on inode #2 (deleted), B on inode #4.",
        "  Why: the lock belongs to the file, and the path now names a different file.",
        "  Fix: never delete a live lock file, or lock something that cannot be deleted.",
        "",
        "  lockfuzz replay reports/example.json",
    ]


def test_junit_has_a_failure_for_each_bug_and_keeps_text_as_text():
    root = ElementTree.fromstring(junit_xml(hostile_run(), "run").encode())
    bugs = sum(len(result.bugs) for result in hostile_run().targets)
    assert int(root.get("failures")) == len(root.findall(".//failure")) == bugs > 0
    assert root[-1].get("name").startswith('<img src=x onerror="alert(1)">]]>&')


def test_markdown_keeps_text_as_text():
    text = run_markdown(hostile_run(), "run")
    outside_code = re.sub(r"(?ms)^(`{3,})\w+\n.*?^\1$", "", text)
    assert not re.search(r"(?<!\\)<img|\x1b|\x00", outside_code)
    assert len({len(re.findall(r"(?<!\\)\|", line)) for line in text.splitlines() if line.startswith("|")}) == 1


def test_targets_never_share_a_file_name():
    names = ["a/b.py:L", "a-b.py:L", "../x", "", HOSTILE]
    assert len({slug(name) for name in names}) == len(names)
    assert all(re.fullmatch(r"[\w-]{1,70}", slug(name)) for name in names)


PROBE = """<script>onload = async () => {
  const seen = {};
  for (const frame of document.querySelectorAll("iframe")) {
    const page = frame.contentDocument, all = (selector) => [...page.querySelectorAll(selector)];
    const cell = page.querySelector(".matrix .bug a");
    const finding = page.getElementById(cell.getAttribute("href").slice(1));
    seen[frame.width] = {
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
def test_the_page_in_a_browser(scheme, paper, tmp_path):
    (tmp_path / "index.html").write_text(page_html(hostile_run(), "run"))
    (tmp_path / "probe.html").write_text(PROBE)
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags += f" disable-sync allow-file-access-from-files dump-dom blink-settings=preferredColorScheme={scheme}"
    if os.geteuid() == 0:
        flags += " no-sandbox"
    command = ["chromium", *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={tmp_path}/profile"]
    dump = subprocess.run([*command, (tmp_path / "probe.html").as_uri()], capture_output=True, text=True, check=True)
    seen = json.loads(unescape(re.search(r"<body>(.*)</body>", dump.stdout)[1]))
    wanted = {"fits": True, "foreign": 0, "requests": 0, "deadLinks": 0, "overlapping": 2, "paper": paper}
    assert seen == dict.fromkeys(["380", "1300"], wanted | {"cell": "✕ bug\none-holder"})
