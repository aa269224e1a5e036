"""report.html in a real browser."""

import shlex
import shutil

import pytest
from reports.report_samples import HOSTILE_SHOWN, finding, hostile_run, line, result, store

from opconform.cases.vocabulary import DTYPES, LAYOUTS, NPU_FORMATS
from opconform.results.model import Symptom, Worst

SCRIPT = "repro/avg_pool2d_0123abcd.py"


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("there is no chromium on PATH")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium)
        yield browser
        browser.close()


@pytest.fixture
def visit(browser):
    """Opens a folder's page, which must raise no error and load nothing but itself."""
    page, errors, requests = browser.new_page(offline=True), [], []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: errors.append(message.text))
    page.on("request", lambda request: requests.append(request.url))

    def visit(folder, view=""):
        page.goto((folder / "report.html").as_uri() + view)
        return page

    yield visit
    page.close()
    assert errors == [] and len({url.partition("#")[0] for url in requests}) == 1


@pytest.fixture
def run(tmp_path):
    failures = [result(number, "wrong", dtype="f16", layout="strided", reason="Tail is zero") for number in (17, 18)]
    results = [
        result(1, closeness=0.02),
        result(2, dtype="f16", closeness=0.97),
        result(3, dtype="f16", layout="strided", closeness=0.01),
        result(4, layout="nc1hwc0", formats={"input": "contiguous"}),
        result(5, "unsupported", op="max_pool2d", reason="no such kernel"),
        result(6, "crash", op="max_pool2d", known="ticket 12"),
        *failures,
    ]
    findings = [finding(failures, needs=["channels above 16"], irrelevant=["batch"], repro=SCRIPT)]
    facts = {"simulated": True, "allow": ["tf32"], "stale_expectations": ["op = pad"], "versions": {"torch": "2.13"}}
    return store(tmp_path / "run", results, findings, **facts)


def listed(page):
    return page.locator("#list summary code").all_text_contents()


def test_the_page_tells_the_run(visit, run):
    page = visit(run)
    wanted = {
        "header": ["does not conform", "cpu (test)", "torch 2.13", "tf32", "simulated"],
        "#findings": ["explains 2 cases", "channels above 16", "batch", "got nan, expected 4", "opconform run"],
        "#expectations": ["ticket 12", "op = pad"],
        "#coverage": ["1 unsupported", "no such kernel", "contiguous, strided"],
    }
    for selector, words in wanted.items():
        assert [each for each in words if each not in page.inner_text(selector)] == []
    assert page.get_attribute("#findings a", "href") == SCRIPT
    assert page.locator(".heat .wrong").all_text_contents() == ["0", "nan", "-3", "4", "3000", "inf"]
    assert page.locator(".heat .wrong").nth(1).get_attribute("title") == "[0, 0, 3, 5]: nan"
    assert page.locator(".bars span").all_text_contents() == ["2", *[""] * 18, "1"]
    assert page.locator("#closeness code").first.text_content() == line(2, dtype="f16")
    assert page.locator("#matrix [data-layout=nc1hwc0]").count() == 0  # that format never ran
    light = page.evaluate("getComputedStyle(document.body).backgroundColor")
    page.emulate_media(color_scheme="dark")
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") != light


def test_the_matrix_the_status_and_the_search_filter_the_cases(visit, run):
    page, strided = visit(run), [line(number, dtype="f16", layout="strided") for number in (17, 18, 3)]
    assert len(listed(page)) == 8
    page.click("#matrix button.cell.fail[data-op][data-layout]")
    assert listed(page) == strided
    page.select_option("#state", "pass")
    assert listed(page) == strided[2:]
    page.click("#matrix th [data-op=max_pool2d]")
    assert listed(page) == [line(6, "max_pool2d"), line(5, "max_pool2d")]
    page.click("#findings [data-finding]")
    assert listed(page) == strided[:2]
    page.click("#clear")
    page.fill("#search", "TAIL [1,18")
    assert listed(page) == strided[1:2]
    page.fill("#search", "nowhere")
    assert page.inner_text("#count") == "No case matches."


def test_text_stays_text(visit, tmp_path):
    page = visit(hostile_run(tmp_path / "run"))
    page.click("#matrix button.cell.fail")
    assert listed(page) == [HOSTILE_SHOWN]
    assert shlex.split(page.text_content("#list .command"))[:3] == ["opconform", "run", HOSTILE_SHOWN]
    assert page.text_content("#findings summary code") == HOSTILE_SHOWN
    assert page.locator("#findings dd").all_text_contents()[:6] == [HOSTILE_SHOWN] * 6
    assert page.locator("img, #findings a").count() == 0
    assert page.evaluate("window.hacked") is None


def test_100_000_cases_are_all_there_but_few_are_in_the_document(visit, tmp_path):
    page = visit(store(tmp_path / "run", [result(n, "pass" if n % 1000 else "wrong") for n in range(100_000)]))
    assert page.locator("*").count() < 1000
    page.click("#next")
    assert page.inner_text("#count") == "26 to 50 of 100,000"
    page.fill("#search", "[1,99999,")
    assert listed(page) == [line(99_999)]


@pytest.fixture
def mixed(tmp_path):
    """126 operators, and findings that are stored in the wrong order."""
    wrong = [
        result(n, "wrong", dtype=dtype, symptom=Symptom.VALUES, error=n / 100, worst=Worst((0,), 1.5, 2.5, 0.01))
        for n, dtype in ((11, "f16"), (31, "bf16"), (21, "f16"))
    ]
    crash = result(7, "crash", op="max_pool2d", layout="channels_last", backward=True)
    results = [
        *(result(1, op=f"op{n}", dtype=dtype) for n in range(124) for dtype in DTYPES),
        *(result(2, op="op1", layout=layout) for layout in (*LAYOUTS, *NPU_FORMATS)),
        *(result(100 + n, closeness=n / 40) for n in range(40)),
        *(result(200 + n, "unsupported", reason="no such format" if n else "no backward pass") for n in range(9)),
        result(8, "error", inherited=True),
        *wrong,
        crash,
    ]
    findings = [finding(wrong, worst_case=wrong[1].case, worst_result=wrong[1]), finding([crash], result=crash)]
    return store(tmp_path / "mixed", results, findings)


def test_the_first_screen_says_what_to_fix_first(visit, mixed):
    page = visit(mixed)
    assert all(words in page.inner_text("header") for words in ("2 findings", "killed its process", "1 inherited"))
    cards = page.locator(".finding summary").all_inner_texts()
    assert cards[0].split()[:2] == ["1", "crash"] and "errors up to 31%" in cards[1]
    assert page.locator("#finding-2 .heat").first.locator("th").all_text_contents() == ["", "4", "5", "2", "3"]
    page.fill("#about", "crash")
    assert page.locator(".finding:visible").count() == 1


@pytest.mark.parametrize(
    ("view", "numbers"),
    [
        ("search=float16+wrong", [11, 21]),
        ("search=f16+wrong&order=error", [21, 11]),
        ("search=crash", [7]),
        ("search=channels-last&family=pool", [7]),
        ("direction=backward", [7]),
        ("state=failing&order=error", [31, 21, 11, 7]),
        ("near=0.9&order=error", [139, 138, 137, 136]),
    ],
)
def test_a_view_can_be_linked_to(visit, mixed, view, numbers):
    assert [int(case.split(",")[1]) for case in listed(visit(mixed, f"#cases?{view}"))] == numbers


def test_a_view_survives_back_and_reload(visit, mixed):
    page = visit(mixed)
    page.select_option("#state", "wrong")
    wrong = listed(page)
    assert len(wrong) == 3 and "got 1.5, expected 2.5" in page.inner_text("#list")
    page.click("#list summary")
    page.click("#list details[open] a")
    assert "#finding-2" in page.url and page.locator("#finding-2[open]").count() == 1
    page.click("#coverage summary:has-text('pool')")
    page.click("#coverage button:text-is('1 unsupported')")
    assert listed(page) == [line(200)]
    page.go_back()
    page.reload()
    assert listed(page) == wrong and page.input_value("#state") == "wrong"


def test_the_keyboard_reaches_everything_in_few_stops(visit, mixed):
    page = visit(mixed, "#matrix")
    assert page.locator("#matrix tbody tr:visible").count() == 4  # the family without failures is folded
    for key in ("Tab", "ArrowDown", "ArrowDown", "ArrowRight", "Enter", "Tab", "Enter", "Tab"):
        page.keyboard.press(key)
    assert len(listed(page)) == 25 and page.locator("#list .command:focus").count() == 1
    assert page.locator("#matrix button:not([tabindex='-1'])").count() == 1
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    assert page.evaluate("getSelection().toString()").startswith("opconform run")


@pytest.mark.parametrize("width", [420, 1280])
def test_nothing_lies_off_the_edge(visit, mixed, width):
    page = visit(mixed)
    page.set_viewport_size({"width": width, "height": 800})
    page.evaluate("document.querySelectorAll('details').forEach((each) => { each.open = true; })")
    overflows = "(all) => all.filter((each) => each.scrollWidth > each.clientWidth).map((each) => each.className)"
    assert page.eval_on_selector_all("html, .card", overflows) == []
