"""The report, in a real browser."""

import base64
import io
import json
import math
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from playwright.sync_api import sync_playwright

import harness
from harness.runs import RunFolder, read_metrics
from harness.runs.media import Media
from harness.runs.report import gallery, write_report
from harness.runs.report.curves import MetricCurve, read_curves
from harness.runs.tested import RecordedTest, record_test
from tests.runs.helpers import make_config, make_run, make_search
from tests.runs.in_process import (
    POINTS,
    Slope,
    command,
    make_model,
    one_rank_here,
    step,
    write_project,
)

MARKUP = "</script><i>\"'{{ 1 }}&amp;<!--"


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


@pytest.fixture
def train(tmp_path, monkeypatch):
    """A real run or search of `Slope`, or of a trial in this file."""
    monkeypatch.chdir(tmp_path)

    def train_(trial=Slope, **settings):
        entrypoint = f"{trial.__module__}:{trial.__name__}"
        file = write_project(tmp_path, entrypoint=entrypoint, **settings)
        assert (ran := command("run", file, "-o", "run")).code == 0, ran.text
        return tmp_path / "run"

    with one_rank_here() as patch:
        patch.setattr("harness.api.trained.warm_up", lambda config: None)
        yield train_


def add_rows(folder, kind, *rows, keep_rows=0):
    log = folder.metrics_log(keep_rows)
    for batches, metrics in enumerate(rows, 1):
        log.append(kind, batches, 0, metrics)
    log.close()


def add_media(folder, type_, name, contents):
    log = folder.metrics_log(len(folder.metrics_file.read_text().splitlines()))
    for batches, content in enumerate(contents, 1):
        log.append_media(Media(type_, name, batches), 0, content)
    log.close()


def png(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def card(page, name, eyebrow=""):
    cards = page.locator("figure", has=page.get_by_role("heading", name=name, exact=True))
    return cards.filter(has=page.locator(".eyebrow", has_text=eyebrow))


def texts(parent, selector):
    return parent.locator(selector).all_text_contents()


def pressed(figure):
    return texts(figure, "button[aria-pressed=true]")


def heights(figure):
    """Of each line, as a share of the plot's."""
    measure = "all => all.map(l => l.getBBox().height / l.ownerSVGElement.height.baseVal.value)"
    return figure.locator(".line").evaluate_all(measure)


def hover(page, target):
    target.hover(force=True)
    return page.locator("#tooltip").inner_text().split()


def column(page, index):
    return page.locator(f"#runs tbody td:nth-child({index})").all_inner_texts()


def test_a_run_has_every_kind_of_chart_and_hovering_gives_its_values(open_report, tmp_path):
    folder = make_run(tmp_path / "run")
    page = open_report(folder.path)
    assert list(zip(texts(page, "figure h3"), texts(page, "figure .eyebrow"), strict=True)) == [
        ("loss", "training and validation"),
        ("accuracy", "validation"),
        ("main/lr", "schedule"),
        ("main/grad_norm", "gradients"),
        ("samples_per_second", "throughput"),
    ]
    rows = [row for row in read_metrics(folder.metrics_file) if row["batches"] == 300]
    loss = page.locator("figure[data-name=loss]")
    title, batch, *shown = hover(page, loss.locator("circle").nth(2))
    assert (title, batch) == ("batch", "300")
    assert dict(zip(shown[::2], map(float, shown[1::2]), strict=True)) == pytest.approx(
        {row["kind"]: row["metrics"]["loss"] for row in rows}, rel=1e-4
    )


def test_axes_have_labels_and_the_buttons_show_which_are_logarithmic(open_report, tmp_path):
    trials = [{"loss": 0.01 * n, "hyperparameters": {"lr": 10.0**-n}} for n in (1, 2, 4)]
    page = open_report(make_search(tmp_path / "search", trials))
    assert page.locator("figure svg .label").count() == 2 * page.locator("figure").count() == 14
    loss, rate = card(page, "loss", "validation"), card(page, "lr")
    assert (texts(loss, ".label"), pressed(loss)) == (["batches", "loss (log scale)"], ["log y"])
    assert (texts(rate, ".label"), pressed(rate)) == (["lr (log scale)", "best loss"], ["log x"])

    def middle_dot():
        a, b, c = sorted(float(dot.get_attribute("cx")) for dot in rate.locator("circle").all())
        return (b - a) / (c - a)

    assert middle_dot() == pytest.approx(2 / 3)
    rate.get_by_role("button", name="log x").click()
    assert (texts(rate, ".label"), pressed(rate)) == (["lr", "best loss"], [])
    assert middle_dot() == pytest.approx(99 / 999)


def test_a_short_run_shows_the_loss_of_each_batch(open_report, train):
    page = open_report(train(min_validation_period=None, checkpoint_policy="none"))
    tile = page.locator(".tile", has_text="Batches")
    assert texts(tile, "*") == ["Batches trained", "6", "with a batch size of 4"]
    model, optimizer = make_model()
    dots = card(page, "loss").locator("g").first.locator("circle").all()
    for index, (dot, batch) in enumerate(zip(dots, POINTS.split(4) * 2, strict=True)):
        shown = hover(page, dot)
        assert shown[:2] == ["batch", str(index + 1)]
        loss = step(model, optimizer, batch, 1).item()
        assert float(shown[shown.index("training") + 1]) == pytest.approx(loss, rel=1e-4)
    # What was recorded only once is a figure, and not a plot with one dot.
    assert texts(card(page, "optimizer_0/lr"), "svg, strong, small") == ["0.01", "at batch 6"]


def test_a_script_that_logs_now_and_then_has_its_points_at_those_batches(tmp_path):
    model, optimizer = make_model()
    with harness.init(output=tmp_path / "run") as context:
        model, optimizer = context.wrap_model(model), context.wrap_optimizer(optimizer)
        for index, batch in enumerate(context.batches(torch.utils.data.DataLoader(POINTS, 2)), 1):
            step(model, optimizer, batch, 1)
            if index in (2, 5):
                context.log(index=index)
    curve = read_curves(tmp_path / "run/metrics.jsonl", each_batch=True)["training", "index"]
    assert curve.batches.tolist() == curve.values.tolist() == [2, 5]


@pytest.mark.parametrize(("diverged", "state"), [(1, "completed"), (3, "completed"), (3, "failed")])
def test_diverged_trials_flatten_no_plot(open_report, tmp_path, diverged, state):
    """Even if they are most of the search, and were far off at their first validation."""
    trials = [{"loss": n / 10, "hyperparameters": {"lr": n}} for n in range(1, 3 + diverged)]
    search = make_search(tmp_path / "search", trials)
    for path in sorted(search.glob("trials/*"))[2:]:
        add_rows(folder := RunFolder(path), "validation", {"loss": 1e6}, {"loss": 1e30})
        folder.update(state=state, best_metric=1e6, metrics={"loss": 1e30})
    page = open_report(search)
    loss, rate = card(page, "loss", "validation"), card(page, "lr")
    assert min(heights(loss)[-2:]) > 0.7
    assert max(map(float, texts(rate, ".y-tick"))) == 0.2
    arrows = [each.get_attribute("d") for each in loss.locator(".outlier").all()]
    assert len(set(arrows)) == rate.locator(".outlier").count() == diverged

    loss.get_by_role("button", name="outliers").click()
    assert max(heights(loss)[-2:]) < 0.01 and loss.locator(".outlier").count() == 0


def test_trials_that_are_only_worse_stay_on_the_scale(open_report, tmp_path):
    trials = [{"loss": loss, "hyperparameters": {"lr": loss}} for loss in (0.01, 1, 2, 5)]
    page = open_report(make_search(tmp_path / "search", trials))
    assert page.locator(".outlier").count() == page.get_by_text("outliers").count() == 0


def test_the_table_says_why_trials_ended(open_report, tmp_path):
    search = make_search(tmp_path / "search", [{"loss": n, "state": "stopped"} for n in range(5)])
    _, second, third, fourth, fifth = map(RunFolder, sorted(search.glob("trials/*")))
    second.update(stop_reason=MARKUP)
    third.update(stop_reason="out of date", state="completed")
    fourth.update(stop_reason="no better", metrics={"loss": math.nan})
    error = 'The trial failed in batch 0:\n  File "a.py"\n    f()\nValueError: no data\nA note'
    fifth.update(state="failed", error=error)
    page = open_report(search)
    whys = ["", MARKUP, "", "its last loss was nan", "ValueError: no data"]
    assert texts(page, ".why") == whys and page.locator("i").count() == 0


class WithSetsAndMedia(Slope):
    def __init__(self, context):
        super().__init__(context)
        self.confusion = context.wrap_reducer(sum, "confusion", for_training=False)

    def build_validation_data_loader(self):
        return {name: harness.DataLoader(POINTS, 4) for name in ("clean", "training")}

    def build_test_data_loader(self):
        return harness.DataLoader(POINTS, 6)

    def evaluate_batch(self, batch):
        name, batches = self.context.current_data_set(), self.batches
        if name == "clean":
            self.context.log_image("picture", np.full((3, 5), 10 * batches, np.uint8))
            self.context.log_text("sample", f"after\n{batches}")
        self.confusion.update(torch.tensor([[batches, 1], [0, 2]]))
        return {"loss": len(name or "") + 1 / (batches + 2)}


def test_named_sets_a_test_images_text_and_matrices_are_shown(open_report, train):
    searcher = {"metric": "clean/loss", "max_length": {"batches": 6}}
    run = train(WithSetsAndMedia, searcher=searcher)
    assert command("evaluate", run, "--on", "test").code == 0
    page = open_report(run)
    loss = card(page, "loss")
    assert texts(loss, ".series") == ["training", "clean", "training (validation set)"]
    shown = " ".join(hover(page, loss.locator("circle").last))
    assert "batch 6 training (validation set) 8.125 clean 5.125" in shown
    tile = page.locator(".tile", has_text="Test")
    assert texts(tile, "*") == ["Test loss", "0.125", "checkpoint at batch 6"]
    assert texts(card(page, "confusion", "test"), ".value") == ["12", "2", "0", "4"]

    for position, batches in enumerate([2, 4, 6]):
        for slider in page.get_by_role("slider").all():
            slider.fill(str(position))
        image = card(page, "clean/picture").locator("img")
        assert image.evaluate("image => image.decode().then(() => image.naturalWidth)") == 5
        content = base64.b64decode(image.get_attribute("src").partition(",")[2])
        assert np.unique(Image.open(io.BytesIO(content))).tolist() == [10 * batches]
        sample = texts(card(page, "clean/sample"), "pre, output")
        assert sample == [f"after\n{batches}", f"batch {batches}"]
        assert texts(card(page, "clean/confusion"), ".value") == [str(3 * batches), "3", "0", "6"]
    cell = card(page, "clean/confusion").locator(".cell").nth(1)
    assert hover(page, cell) == ["row", "0,", "column", "1", "clean/confusion", "3"]

    for width in 40, 340:  # The first is too narrow for anything, but must cause no error.
        page.set_viewport_size({"width": width, "height": 700})
        page.reload()
    assert page.evaluate("document.documentElement.scrollWidth") == 340


def test_each_task_keeps_its_training_beside_its_validation(open_report, tmp_path):
    folder, rows = make_run(tmp_path / "run"), [{"depth": {"loss": 1}, "mask/loss": 2}] * 2
    add_rows(folder, "training", *rows)
    add_rows(folder, "validation", *rows, keep_rows=2)
    page = open_report(folder.path)
    assert texts(page, "figure h3") == ["depth/loss", "mask/loss"]
    assert texts(page, "figure .series") == ["training", "validation"] * 2


def test_media_that_cannot_be_drawn_hide_nothing_else(open_report, tmp_path):
    folder = make_run(tmp_path / "run")
    odd = [[math.nan, -1.5], [np.finfo(float).max, math.inf]]
    add_rows(folder, "validation", {"odd": odd, "huge": np.eye(129)})
    add_media(folder, "image", "training/lost", [png(np.zeros((2, 2), np.uint8))])
    add_media(folder, "text", "training/long", [b"a" * 10_001])
    next(folder.path.glob("media/*.png")).write_bytes(b"damaged")
    page = open_report(folder.path)
    assert "is missing or damaged" in card(page, "lost").inner_text()
    assert "the first 10,000 characters" in card(page, "long").inner_text()
    assert "over 128 rows or columns is not drawn" in card(page, "huge").inner_text()
    cells = card(page, "odd").locator(".cell").all()
    assert [hover(page, cell)[-1] for cell in cells] == ["nan", "-1.5", "1.7977e308", "inf"]


@pytest.mark.parametrize(("room", "shown"), [(8_000_000, 31), (20_000, None)])
def test_many_images_are_thinned_to_fit_and_keep_both_ends(
    open_report, tmp_path, monkeypatch, room, shown
):
    monkeypatch.setattr(gallery, "MOST_BYTES", room)
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    folder = make_run(tmp_path / "run")
    noise = np.random.default_rng(0).integers(256, size=(60, 48, 48, 3), dtype=np.uint8)
    add_media(folder, "image", "training/noise", map(png, noise))
    page = open_report(folder.path)
    (media,) = json.loads(page.locator("#data").text_content())["media"]
    batches = [frame["batches"] for frame in media["frames"]]
    assert (batches[0], batches[-1]) == (1, 60) and len(json.dumps(media["frames"])) < 1.01 * room
    assert f"{shown or len(batches)} of 60 are shown" in card(page, "noise").inner_text()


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
    assert hover(page, dot) == ["0002", "o", "sgd", "best", "loss", "0.1"]
    cross = page.locator("figure[data-name=lr] .broken")
    assert hover(page, cross) == ["0003", "lr", "9", "best", "loss", "no", "result"]

    assert page.locator("figure[data-name=accuracy] .broken").count() == 10
    page.get_by_role("cell", name="0004").click()
    assert page.locator("figure[data-name=accuracy] .plain").count() == 1


def test_users_names_and_values_stay_text(open_report, tmp_path):
    text = MARKUP
    for name, value in ("a<i>", text), ("b", "plain"):
        folder = make_run(tmp_path / name, name=text, hyperparameters={text: value})
        folder.update(error=text, metrics={text: text})
        add_rows(folder, "training", {text: 1})
    page = open_report(tmp_path / "a<i>", tmp_path / "b")
    assert page.locator("h1").inner_text() == text
    assert page.locator("figure h3").all_inner_texts() == [text, text]
    assert column(page, 5) == [text, "plain"]
    assert "a<i>" in hover(page, page.locator("#metrics circle").first)
    assert page.locator("i").count() == 0


def test_users_text_stays_text_in_sets_tests_and_media(open_report, tmp_path):
    folder, data_set = make_run(tmp_path / "run"), "<i>set"
    row = {f"{data_set}/loss": 1, "other/loss": 2, MARKUP: [[1, 2], [3, 4]]}
    add_rows(folder, "validation", row, row)
    add_media(folder, "text", f"validation/{MARKUP}", [MARKUP.encode()])
    add_media(folder, "image", f"validation/{MARKUP}", [png(np.zeros((2, 2), np.uint8))])
    record_test(folder.path, RecordedTest({MARKUP: 0.25}, 2, "checkpoint", [MARKUP]))
    subject = f"checkpoint at batch 2, with {MARKUP}"

    page = open_report(folder.path)
    assert texts(page, "figure .series") == [data_set, "other"]
    assert texts(page, "#media h3, #media pre") == [MARKUP] * 4
    assert page.locator("img").get_attribute("alt") == MARKUP
    assert texts(page.locator(".tile").nth(1), "*") == [f"Test {MARKUP}", "0.25", subject]
    assert texts(page.locator(".details .card").first, ".hint, dt") == [subject, MARKUP]
    assert MARKUP in " ".join(hover(page, page.locator(".cell").first))
    assert page.locator("i").count() == 0

    page = open_report(folder.path, make_run(tmp_path / "untested", loss=1).path)
    assert texts(page, "th")[3] == f"test {MARKUP}" and column(page, 4) == ["0.25", "-"]
    assert page.get_by_role("cell", name="0.25").get_attribute("title") == subject
    assert page.locator("i").count() == 0


class FailsLate(Slope):
    before_batch = staticmethod(lambda context, index: 1 / (5 - index))


def test_a_run_that_failed_gives_its_best_validation_and_not_its_last(open_report, train):
    with pytest.raises(ZeroDivisionError):
        train(FailsLate)
    page = open_report("run")
    assert texts(page, "header .state") == ["failed"]
    assert texts(page.locator(".tile").first, "*") == ["Best loss", "0.1", "smaller is better"]
    assert texts(page.locator(".details .card").first, "h3, dd") == ["Last validation", "2.1"]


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
