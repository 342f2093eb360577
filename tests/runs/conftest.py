import sys

import pytest

from harness.cli import main


@pytest.fixture
def harness(tmp_path, monkeypatch, capsys):
    """Run the command in `tmp_path`. Returns what it printed, having checked its exit code."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, code=0):
        monkeypatch.setattr(sys, "argv", ["harness", *map(str, arguments)])
        with pytest.raises(SystemExit) as ending:
            main()
        output = capsys.readouterr()
        assert ending.value.code == code, output
        return output.err if code else output.out

    return run
