import pytest
from reports.report_samples import hostile_run, line, opconform, result, store

from opconform.results.diff import ChangeKind, compare_results


def kinds(old, new):
    return [kind for kind, changes in compare_results(old, new).changes.items() if changes]


@pytest.mark.parametrize(
    ("old", "new", "kind"),
    [
        *((old, "wrong", ChangeKind.BROKE) for old in ("pass", "unsupported", "skipped", None)),
        *(("pass", new, ChangeKind.BROKE) for new in ("imprecise", "error", "crash", "timeout")),
        *(
            ("pass", new, ChangeKind.UNCHECKED)
            for new in ("unsupported", "fallback", "undecided", "skipped", "invalid")
        ),
        ("wrong", "pass", ChangeKind.FIXED),
        ("wrong", "unsupported", ChangeKind.UNCHECKED),
        ("wrong", "crash", ChangeKind.FAILS_DIFFERENTLY),
        ("fallback", "pass", ChangeKind.NOW_CHECKED),
        ("wrong", None, ChangeKind.ONLY_OLD),
        (None, "pass", ChangeKind.ONLY_NEW),
        ("wrong", "wrong", None),
        ("pass", "pass", None),
    ],
)
def test_each_change_of_status_has_one_kind(old, new, kind):
    assert kinds(*([result(1, status)] if status else [] for status in (old, new))) == ([kind] if kind else [])


@pytest.mark.parametrize(
    ("old", "new", "shown"), [(0.1, 0.9, True), (0.0, 0.3, True), (0.001, 0.1, False), (0.6, 0.9, False)]
)
def test_much_closer(old, new, shown):
    assert kinds([result(1, closeness=old)], [result(1, closeness=new)]) == [ChangeKind.CLOSER] * shown


@pytest.mark.parametrize(
    ("old", "new", "shown"), [(1e-5, 1e-3, False), (1e-5, 0.02, True), (1.0, 1.5, False), (0.1, 0.25, True)]
)
def test_slower(old, new, shown):
    assert kinds([result(1, device_seconds=old)], [result(1, device_seconds=new)]) == [ChangeKind.SLOWER] * shown


def test_tiny_kernels_are_slower_only_if_most_of_them_are():
    def run(slow):
        return [result(number, device_seconds=1e-4 if number < slow else 1e-5) for number in range(30)]

    assert compare_results(run(0), run(10)).slower_operators == []
    assert compare_results(run(0), run(25)).slower_operators == [("avg_pool2d", pytest.approx(10), 30)]


def test_a_break_exits_1_and_lists_are_capped(tmp_path):
    old = store(tmp_path / "old", [result(n) for n in range(30)], versions={"torch": "2.11"})
    new = store(tmp_path / "new", [result(n, "wrong") for n in range(30)], versions={"torch": "2.13"}, allow=["tf32"])
    done = opconform("diff", old, new)
    assert (done.returncode, done.stdout.count("pass -> wrong")) == (1, 20)
    for text in ("Broke: 30 cases", "10 more", line(0), "torch: 2.11 -> 2.13", "allowed: none -> tf32"):
        assert text in done.stdout
    back = opconform("diff", new, old, "--limit", "0")
    assert (back.returncode, back.stdout.count("wrong -> pass")) == (0, 30)


def test_slower_and_closer_do_not_change_the_exit_status(tmp_path):
    old = store(tmp_path / "old", [result(1, closeness=0.1, device_seconds=0.01)])
    new = store(tmp_path / "new", [result(1, closeness=0.9, device_seconds=0.1)])
    done = opconform("diff", old, new)
    assert done.returncode == 0
    assert "10 ms -> 100 ms (10.0x)" in done.stdout and "0.10 -> 0.90" in done.stdout


def test_a_new_run_that_stopped_early_or_checked_nothing_is_no_pass(tmp_path):
    old = store(tmp_path / "old", [result(1), result(2)])
    stopped = store(tmp_path / "stopped", [result(1)], planned=2, complete=False)
    empty = store(tmp_path / "empty", [result(1, "unsupported"), result(2, "unsupported")])
    assert [opconform("diff", *pair).returncode for pair in ((old, stopped), (old, empty), (stopped, old))] == [2, 2, 0]


def test_a_kernels_text_cannot_steer_the_terminal(tmp_path):
    done = opconform("diff", store(tmp_path / "old", [result(5)]), hostile_run(tmp_path / "new"))
    assert done.returncode == 1 and "\\x1b[31m" in done.stdout
    assert "\x00" not in done.stdout and "\n# h" not in done.stdout
