"""Renders a run as JUnit XML. Each target is a test suite, with one case for its verdict and one for each finding."""

from xml.etree.ElementTree import Element, SubElement, indent, tostring

from lockfuzz.data.finding import finding_text, full_name, name_of
from lockfuzz.data.results import Result, Run, verdict_text
from lockfuzz.data.words import one_line, printable
from lockfuzz.report.files import file_of


def junit_xml(run: Run) -> str:
    root = Element("testsuites", name="lockfuzz")
    root.extend(_suite(result, run.seed) for result in run.targets)
    _count(root)
    del root.attrib["skipped"]  # The JUnit schema allows this attribute only on a single suite.
    indent(root)
    return '<?xml version="1.0" encoding="utf-8"?>\n' + tostring(root, encoding="unicode") + "\n"


def _suite(result: Result, seed: int) -> Element:
    target = printable(result.target)
    suite = Element("testsuite", name=target, time=str(result.seconds))
    SubElement(SubElement(suite, "properties"), "property", name="seed", value=str(seed))
    search = SubElement(suite, "testcase", classname=target, name="search", time=str(result.seconds))
    if result.verdict == "inconclusive":
        SubElement(search, "error", message="inconclusive").text = verdict_text(result)
    else:
        SubElement(search, "system-out").text = verdict_text(result)
    for finding in result.findings:
        name = name_of(finding.key) if finding.nth == 1 else printable(full_name(finding))
        case = SubElement(suite, "testcase", classname=target, name=name)
        kind = f"accepted {finding.kind}" if finding.accepted else finding.kind
        message = one_line(f"{kind}: {finding.message}")
        outcome = SubElement(case, "failure" if finding.fails else "skipped", message=message)
        outcome.text = finding_text(finding, file_of(finding))
    _count(suite)
    return suite


def _count(element: Element) -> None:
    for attribute, tag in (("tests", "testcase"), ("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
        element.set(attribute, str(len(element.findall(f".//{tag}"))))
