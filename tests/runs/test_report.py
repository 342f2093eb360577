"""The report, in a real browser."""

import json
import math
import shutil

import numpy as np
import pytest
from playwright.sync_api import sync_playwright

from harness.runs import RunFolder, read_metrics
from harness.runs.report import write_report
from harness.runs.report.curves import MetricCurve, read_curves
from tests.runs.helpers import make_config, make_run, make_search


@pytest.fixture(scope="module")
def tab():
    with sync_playwright() as playwright:
        # With no Chromium on the path, Playwright's own is used.
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        yield browser.new_context(offline=True, viewport={"width": 1300, "height": 900})
        browser.close()


@pytest.fixture
def open_report(tab, tmp_path):
    """Every page must also raise no error and ask for nothing but itself."""
    page, problems, output = tab.new_page(), [], tmp_path / "report.html"
    page.set_default_timeout(120_000)
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda message: problems.append(message.text))
    page.on("request", lambda sent: sent.url == output.as_uri() or problems.append(sent.url))

    def open_(*folders):
        page.goto(write_report(folders, output).as_uri())
        return page

    yield open_
    page.close()
    assert problems == []


def hover(page, target):
    target.hover(force=True)
    return page.locator("#tooltip").inner_text().split()


def column(page, index):
    return page.locator(f"#runs tbody td:nth-child({index})").all_inner_texts()


def test_a_run_has_every_kind_of_chart_and_hovering_gives_its_values(open_report, tmp_path):
    folder = make_run(tmp_path / "run")
    page = open_report(folder.path)
    charts = page.locator("figure").evaluate_all("all => all.map(f => Object.values(f.dataset))")
    assert charts == [
        ["loss", "training and validation"],
        ["accuracy", "validation"],
        ["main/lr", "schedule"],
        ["main/grad_norm", "gradients"],
        ["samples_per_second", "throughput"],
    ]
    rows = [row for row in read_metrics(folder.metrics_file) if row["batches"] == 300]
    loss = page.locator("figure[data-name=loss]")
    title, batch, *shown = hover(page, loss.locator("circle").nth(2))
    assert (title, batch) == ("batch", "300")
    assert dict(zip(shown[::2], map(float, shown[1::2]), strict=True)) == pytest.approx(
        {row["kind"]: row["metrics"]["loss"] for row in rows}, rel=1e-4
    )
    linear = loss.locator(".line").first.get_attribute("d")
    loss.get_by_role("button").click()
    assert loss.locator(".line").first.get_attribute("d") != linear


def test_a_search_has_a_sortable_table_and_hyperparameter_charts(open_report, tmp_path):
    trials = [(0.3, 10.0, "adam"), (0.1, 1e-5, "sgd"), (math.nan, 9.0, "sgd"), (0.2, 0.5, "adam")]
    settings = [{"loss": loss, "hyperparameters": {"lr": lr, "o": o}} for loss, lr, o in trials]
    page = open_report(make_search(tmp_path / "search", settings))
    assert column(page, 1) == ["0002", "0004", "0001", "0003"]
    page.get_by_role("button", name="lr").click()
    assert column(page, 5) == ["1e-05", "0.5", "9", "10"]
    page.get_by_role("button", name="best loss").dblclick()
    assert column(page, 3) == ["0.3", "0.2", "0.1", "-"]

    assert page.locator("#hyperparameters h3").all_inner_texts() == ["lr", "o"]
    dot = page.locator("figure[data-name=o] circle").nth(1)
    assert hover(page, dot) == ["0002", "o", "sgd", "loss", "0.1"]

    assert page.locator("figure[data-name=accuracy] .broken").count() == 1
    page.get_by_role("cell", name="0004").click()
    assert page.locator("figure[data-name=accuracy] .plain").count() == 1


def test_users_names_and_values_stay_text(open_report, tmp_path):
    text = "</script><i>\"'{{ 1 }}&amp;<!--"
    for name, value in ("a<i>", text), ("b", "plain"):
        folder = make_run(tmp_path / name, name=text, hyperparameters={text: value})
        folder.update(error=text, metrics={text: text})
        log = folder.metrics_log(0)
        log.append("training", 1, 0, {text: 1})
        log.close()
    page = open_report(tmp_path / "a<i>", tmp_path / "b")
    assert page.locator("h1").inner_text() == text
    assert page.locator("figure h3").all_inner_texts() == [text, text]
    assert column(page, 5) == [text, "plain"]
    assert "a<i>" in hover(page, page.locator("#metrics circle").first)
    assert page.locator("i").count() == 0


def test_a_run_that_failed_before_its_first_batch_has_a_report(open_report, tmp_path):
    folder = RunFolder(tmp_path / "run")
    folder.create(make_config(), tmp_path, seed=0)
    folder.update(state="failed", error="ValueError: no data")
    text = open_report(folder.path).locator("main").inner_text()
    assert "ValueError: no data" in text and "No metrics" in text


def test_a_long_run_makes_a_small_page_that_keeps_its_spike(open_report, tmp_path):
    folder = make_run(tmp_path / "run")
    row = (
        '{{"kind": "training", "batches": {}, "epoch": 0, "time": 0, "metrics": {{"loss": {}}}}}\n'
    )
    rows = (row.format(20 * step, 77 if step == 25_001 else 1) for step in range(1, 50_001))
    folder.metrics_file.write_text("".join(rows) + '{"kind": "tra')
    page = open_report(folder.path)
    assert (tmp_path / "report.html").stat().st_size < 100_000
    (curve,) = json.loads(page.locator("#data").text_content())["charts"][0]["curves"]
    assert (curve["x"][-1], max(curve["high"]), max(curve["y"])) == (1_000_000, 77, 1.76)
    assert page.locator(".band").count() == 1


def test_points_average_the_finite_values_and_mark_the_others():
    values = np.array([1, 3, math.nan, 5, math.inf, math.nan, 7])
    assert MetricCurve(np.arange(1, 8), values).points(4) == {
        "x": [2, 4, 6, 7],
        "y": [2, 5, None, 7],
        "low": [1, 5, None, 7],
        "high": [3, 5, None, 7],
        "broken": [[3, "nan"], [5, "inf"]],
    }


def test_curves_follow_metrics_that_come_and_go(tmp_path):
    folder = RunFolder(tmp_path)
    log = folder.metrics_log(0)
    rows = [{"a": 1, "list": [1]}, {"a": 2, "top": {"5": 9}, "text": "x"}, {"a": 3, "list": [2]}]
    for batches, metrics in enumerate(rows):
        log.append("training", batches, 0, metrics)
    log.close()
    curves = read_curves(folder.metrics_file)
    found = {name: (c.batches.tolist(), c.values.tolist()) for (_, name), c in curves.items()}
    assert found == {"a": ([0, 1, 2], [1, 2, 3]), "top/5": ([1], [9])}


def test_curves_keep_every_whole_row_among_broken_lines(tmp_path):
    def line(batches, **metrics):
        row = {"kind": "training", "batches": batches, "time": 0, "metrics": metrics}
        return json.dumps(row).encode()

    lines = [
        b"\xef\xbb\xbf" + line(1, loss=1),
        *(line(9, loss=9)[:-3], b"", b"[9]", b'{"kind": "training"}', b"\xff\0\0"),
        line(2, loss=2, worst="caf\udce9.jpg"),
        b"  " + line(3, loss="-Infinity"),
    ]
    (path := tmp_path / "metrics.jsonl").write_bytes(b"\r\n".join(lines))
    (curve,) = read_curves(path).values()
    assert (curve.batches.tolist(), curve.values.tolist()) == ([1, 2, 3], [1, 2, -math.inf])
    assert [row["metrics"]["loss"] for row in read_metrics(path)] == [1, 2, -math.inf]
