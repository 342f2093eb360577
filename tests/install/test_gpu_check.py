"""What `make gpu-check` does when things go wrong, which a rehearsal that passes never shows."""

import os
import re
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tools.dependencies import needed_versions
from tools.gpu_check import CHECKOUT
from tools.gpu_check.environment import CannotCheck, Environment, Machine
from tools.gpu_check.page import PartResult, Results, render
from tools.gpu_check.parts import list_parts
from tools.gpu_check.steps import Step, StepResult, run_step

MACHINE = Machine("3.12.3", 16, "2.11.0", "13.0", ["H100"])


@pytest.fixture
def run(tmp_path):
    """Runs `code` as a file of tests, or else as a benchmark."""

    def run(code, *, as_tests=True, seconds=120):
        (file := tmp_path / "test_it.py").write_text(code)
        step = Step(["pytest", str(file)]) if as_tests else Step(["test_it"], prints_markdown=True)
        variables = Environment(tmp_path, tmp_path).variables
        variables["PYTHONPATH"] = os.pathsep.join([str(CHECKOUT), str(tmp_path)])
        return run_step(step, Path(sys.executable), variables, seconds, tmp_path / "logs")

    return run


def page_of(tmp_path, *steps, planned=1):
    results = Results(tmp_path / "results.json", MACHINE, rehearsal=False)
    results.parts["first"] = PartResult("today", planned, list(steps))
    return render(results, ["first", "second"])


def test_a_crash_keeps_the_outcomes_before_it_and_alike_failures_are_shown_once(run, tmp_path):
    code = """if True:
        import os, pytest
        def test_sound(): pass
        @pytest.mark.parametrize("size", [1, 20])
        def test_faulty(size): raise MemoryError(f"``` {size} bytes")
        def test_crashing(): os._exit(1)
        def test_last(): pass
    """
    page = page_of(tmp_path, run(code))
    assert "| first | **failed** | 2 failed, 1 passed, 1 interrupted, 1 not reached |" in page
    assert "| second | not run |" in page
    assert re.search(r"Failed:\*\* `.*test_faulty\[1\]`, `.*test_faulty\[20\]`.\n\n````text", page)
    assert re.search(r"Interrupted:\*\* `.*test_crashing`", page)


def test_tests_that_are_all_skipped_do_not_pass(run):
    assert run("import pytest\ndef test_it(): pytest.skip('no GPU')").verdict == "failed"


def test_a_step_out_of_time_keeps_its_rows_and_leaves_no_process(run, tmp_path):
    code = """if True:
        import os, signal, time
        if child := os.fork():
            print(f"| {child} |")
            time.sleep(60)
        os.kill(os.getpid(), signal.SIGSTOP)  # as a benchmark's ranks are, between turns
    """
    result = run(code, as_tests=False, seconds=2)
    assert "| first | **out of time** |" in page_of(tmp_path, result)
    child = int(result.tables.strip("| \n"))
    with suppress(psutil.NoSuchProcess):
        assert psutil.Process(child).status() != psutil.STATUS_STOPPED


def test_a_part_that_was_cut_short_does_not_pass(tmp_path):
    page = page_of(tmp_path, StepResult("python -m one", "passed", 1.0), planned=2)
    assert "| first | **interrupted** |" in page


def test_parts_add_up_but_a_rehearsal_never_passes_for_a_gpus_result(tmp_path):
    file = tmp_path / "results.json"
    rehearsed = Results(file, MACHINE, rehearsal=True)
    rehearsed.parts["first"] = PartResult("today", 1, [StepResult("python -m one", "passed", 1.0)])
    rehearsed.save()
    later = render(Results(file, MACHINE, rehearsal=True), ["first"])
    assert "| first | passed |" in later and "Nothing on this page ran on a GPU" in later
    real = render(Results(file, MACHINE, rehearsal=False), ["first"])
    assert "| first | not run |" in real and "1 x H100" in real and "rehearsal" not in real


@pytest.mark.parametrize(("kit", "problem"), [("none", "is missing"), ("", "has no wheels for")])
def test_a_kit_that_does_not_serve_is_refused_before_any_work(tmp_path, kit, problem):
    with pytest.raises(CannotCheck, match=f"{problem}.*make gpu-kit"):
        Environment(tmp_path / "venv", tmp_path / kit).ensure(MACHINE)
    assert not (tmp_path / "venv").exists()


def test_the_kit_follows_another_pythons_markers_and_leaves_out_whole_branches():
    wanted = ["fastai", "nowhere-installed; python_version == '3.99'"]
    needed = needed_versions(wanted, without=["spacy"], markers={"python_version": "3.99"})
    assert needed["fastcore"] and needed["nowhere-installed"] is None
    assert not {"spacy", "thinc"} & needed.keys()


def test_every_gpu_test_is_in_one_part(tmp_path):
    steps = [
        step for part in list_parts(tmp_path, tmp_path, "cuda", True).values() for step in part
    ]
    listed = [file for step in steps if step.command[0] == "pytest" for file in step.command[1:]]
    marked = [
        file.relative_to(CHECKOUT).as_posix()
        for file in (CHECKOUT / "tests").rglob("test_*.py")
        if file.parent.name == "gpu" or re.search(r"mark\.gpu\b", file.read_text("utf-8"))
    ]
    assert sorted(listed) == sorted(marked), "GPU tests go in tests/gpu, and in a part"
