"""Every relative link in the manual leads to a file, and to a heading in it."""

from urllib.parse import unquote, urlsplit

import pytest

from tests.docs.pages import PAGES, anchors, links, name_of


def broken_links(page):
    return [link.text for link in links(page) if not resolves(link)]


def resolves(link):
    url = urlsplit(link.text)
    if url.scheme:
        return True
    target = link.page.parent / unquote(url.path) if url.path else link.page
    return target.exists() and (not url.fragment or url.fragment in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_resolve(page):
    assert broken_links(page) == []


def test_a_missing_file_heading_or_picture_is_noticed(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# A run's `metrics.jsonl`\n\n"
        "```sh\n# comment\n```\n\n"
        "[whole](page.md#a-runs-metricsjsonl) [file](gone.md) ![picture](gone.png)\n\n"
        "| table |\n|---|\n| [heading](#comment) |\n"
    )
    assert broken_links(page) == ["gone.md", "gone.png", "#comment"]
