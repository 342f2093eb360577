"""The manual stays short enough to read, and the README leads to all of it."""

from tests.docs.pages import README, ROOT, links

MANUAL = sorted(ROOT.glob("docs/*.md"))


def test_the_manual_has_at_most_22000_words():
    """They are counted as `cat docs/*.md | wc -w` counts them."""
    words = {page.name: len(page.read_text("utf-8").split()) for page in MANUAL}
    assert sum(words.values()) <= 22_000, f"drop repetition, or move detail to a docstring: {words}"


def test_the_readme_links_to_every_page():
    linked = {link.text for link in links(README)}
    assert [page.name for page in MANUAL if f"docs/{page.name}" not in linked] == []
