"""Rules of the source that the linters cannot check."""

import ast
import subprocess
import sys
from collections import Counter

from tests.jobs import ROOT

CLASSES = [
    node
    for package in ("harness", "optimizer_registry")
    for file in (ROOT / package).rglob("*.py")
    if "template" not in file.parts
    for node in ast.walk(ast.parse(file.read_bytes()))
    if isinstance(node, ast.ClassDef)
]


def test_every_class_has_a_docstring():
    assert [node.name for node in CLASSES if not ast.get_docstring(node)] == []


def test_no_two_classes_share_a_name():
    counts = Counter(node.name.lstrip("_") for node in CLASSES)
    # Both are public: ours, and the one that Determined's projects import.
    assert [name for name, count in counts.items() if count > 1] == ["DataLoader"]


def test_a_native_command_does_not_pass_through_the_determined_layer(tmp_path):
    code = """if True:
        import sys
        from harness.cli import app
        for words in ["init", "."], ["check", "experiment.yaml"]:
            app(words, standalone_mode=False)
        print(*sorted(name for name in sys.modules if name.startswith("harness.determined.")))
    """
    output = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    assert output.splitlines()[-1] == "harness.determined.detection"
