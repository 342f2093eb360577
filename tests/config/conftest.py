from pathlib import Path
from textwrap import dedent

import pytest

from harness.config import ConfigError, load

LENGTH = "searcher: {max_length: {epochs: 1}}\n"


@pytest.fixture
def read(tmp_path, monkeypatch):
    """Loads text as experiment.yaml. A searcher is added at its end, if it has none."""
    monkeypatch.chdir(tmp_path)

    def read(text, *overrides, **options):
        if isinstance(text, str):
            text = dedent(text).lstrip("\n")
            text = (text if "searcher:" in text else f"{text}\n{LENGTH}").encode()
        Path("experiment.yaml").write_bytes(text)
        return load(Path("experiment.yaml"), overrides, **options)

    return read


@pytest.fixture
def faults(read):
    """The lines of the error with which text is refused."""

    def faults(text, *overrides, **options):
        with pytest.raises(ConfigError) as caught:
            read(text, *overrides, **options)
        return str(caught.value).splitlines()

    return faults
