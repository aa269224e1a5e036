import tracemalloc
from xml.etree import ElementTree

from markdown_it import MarkdownIt
from reports.report_samples import HOSTILE_SHOWN, finding, hostile_run, result, store

from opconform.reports.write import write_reports
from opconform.results.folder import ResultsFolder
from opconform.results.summary import Summary


def markdown(folder):
    """As a CI page would show it. Parsing as XML fails on any stray tag."""
    html = (
        MarkdownIt("commonmark").enable(["table", "strikethrough"]).render((folder / "summary.md").read_text("utf-8"))
    )
    return ElementTree.fromstring(f"<div>{html}</div>")


def test_markdown_keeps_text_as_text(tmp_path):
    page, shown = markdown(hostile_run(tmp_path / "run")), HOSTILE_SHOWN.replace("\n", " ")
    ours = {"div", "h2", "h3", "p", "ul", "li", "strong", "code", "table", "thead", "tbody", "tr", "th", "td"}
    assert {element.tag for element in page.iter()} <= ours
    assert "d" not in [element.text for element in page.iter("strong")]
    assert page.find("table/tbody/tr/td").text == shown
    assert shown in [element.text for element in page.iter("code")]
    items = ["".join(element.itertext()) for element in page.iter("li")]
    for label in ("Device:", "Needs:", "Where:", "Looks:", "Note:", "1 case:", "avg_pool2d, 1 unsupported:"):
        assert f"{label} {shown}" in items


def test_markdown_stays_short_and_says_what_matters(tmp_path):
    failures = [result(number, "error", reason="x" * 5000) for number in range(200)]
    findings = [finding([each], number) for number, each in enumerate(failures[:50])]
    run = store(tmp_path / "run", failures, findings, simulated=True, allow=["tf32"])
    text = "".join(markdown(run).itertext())
    assert len(text) < 20_000
    for words in ("does not conform", "proves nothing about Ascend", "Allowed: tf32", "and 30 more", "150 cases"):
        assert words in text


def test_junit_keeps_text_as_text_and_its_counts_add_up(tmp_path):
    suite = ElementTree.parse(hostile_run(tmp_path / "run") / "junit.xml").find("testsuite")
    assert suite.find("testcase").get("name") == HOSTILE_SHOWN
    assert suite.find("testcase/error").get("message") == f"error: {HOSTILE_SHOWN}"
    found = [len(list(suite.iter(tag))) for tag in ("testcase", "failure", "error", "skipped")]
    assert found == [int(suite.get(name)) for name in ("tests", "failures", "errors", "skipped")] == [5, 0, 2, 2]


def test_a_run_without_results_has_reports(tmp_path):
    run = store(tmp_path / "run", [], planned=3, complete=False)
    assert all("Nothing was checked" in (run / name).read_text("utf-8") for name in ("report.html", "summary.md"))


def test_memory_does_not_grow_with_the_cases(tmp_path):
    def peak(count):
        folder = ResultsFolder(store(tmp_path / str(count), [result(n, closeness=0.5) for n in range(count)]))
        summary = Summary(folder.results())
        tracemalloc.start()
        try:
            write_reports(folder, folder.info(), summary)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(12_000) < 1.15 * peak(4_000)
