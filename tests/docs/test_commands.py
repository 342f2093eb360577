"""Every `harness` command in the manual is one that the command line would accept."""

import re
import shlex

import pytest
import typer

from harness.cli import COMMANDS, app
from harness.config import load
from tests.docs.pages import PAGES, ROOT, blocks, code_spans, name_of

GROUP = typer.main.get_command(app)


def command_named(name):
    assert name in COMMANDS, f"there is no `harness {name}`"
    return GROUP.get_command(None, name)


def invocations(script):
    """The words after each `harness` in a shell script, under a launcher or by its path too."""
    for line in script.replace("\\\n", " ").splitlines():
        lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
        lexer.whitespace_split = True
        words = None
        for word in [*lexer, ";"]:
            if word in (";", "&&", "||", "|", ">", ">>", "&"):
                if words is not None:
                    yield words
                words = None
            elif words is not None:
                words.append(word)
            elif word == "harness" or word.endswith("bin/harness"):
                words = []


def typed_commands():
    scripts = [(block, block.text) for block in blocks("sh", "bash", "shell")]
    for block in blocks("console"):
        scripts.append((block, "\n".join(re.findall(r"^\$ (.*)", block.text, re.MULTILINE))))
    return [
        pytest.param(words, id=f"{block} {words[0]}")
        for block, script in scripts
        for words in invocations(script)
    ]


def parse(name, *arguments):
    parsed = command_named(name).make_context(name, list(arguments))
    load(ROOT / "experiment.yaml", parsed.params.get("overrides") or ())


@pytest.mark.parametrize("words", typed_commands())
def test_a_command_in_a_block_parses(words):
    parse(*words)


@pytest.mark.parametrize(
    ("command", "complaint"),
    [
        ("train a.yaml", "no `harness train`"),
        ("run a.yaml --dry", "--dry"),
        ("run a.yaml --set resources.ranks=2", "resources.ranks"),
    ],
)
def test_an_unknown_command_flag_or_key_is_noticed(command, complaint):
    with pytest.raises(Exception, match=complaint):
        parse(*command.split())


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_a_command_in_prose_has_a_real_name_and_real_flags(page):
    for span in code_spans(page):
        if found := re.match(r"harness ([a-z][\w-]*)(.*)", span.text):
            options = command_named(found[1]).params
            known = {flag for option in options for flag in (*option.opts, *option.secondary_opts)}
            flags = set(re.findall(r"(?<=[ \[])--?[a-z][\w-]*", found[2]))
            assert flags <= known | {"--help"}, str(span)


def test_every_command_is_in_the_manual():
    manual = "".join(page.read_text("utf-8") for page in PAGES)
    assert [name for name in COMMANDS if f"harness {name}" not in manual] == []


def test_commands_are_found_wherever_a_script_has_them():
    script = (
        "pip install . && .venv/bin/harness doctor  # harness comment\n"
        "srun --ntasks 8 harness run a.yaml \\\n  --set 'name=a b' > log\n"
    )
    assert list(invocations(script)) == [["doctor"], ["run", "a.yaml", "--set", "name=a b"]]
