"""The manual's pages, read as GitHub renders them."""

import re
from collections import Counter
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"
PAGES = [README, *sorted(ROOT.glob("docs/*.md")), ROOT / "examples" / "README.md"]


@dataclass(frozen=True)
class Piece:
    """A block, a span of code or a link's target, and the line at which it starts."""

    page: Path
    line: int
    text: str

    def __str__(self):
        return f"{name_of(self.page)}:{self.line}"


def name_of(page):
    return str(page.relative_to(ROOT))


def blocks(*languages, pages=PAGES):
    return [
        Piece(page, token.map[0] + 2, token.content)
        for page in pages
        for token in _tokens(page)
        if token.type == "fence" and token.info in languages
    ]


def code_spans(page):
    return [
        Piece(page, line, token.content)
        for line, token in _inline_tokens(page)
        if token.type == "code_inline"
    ]


def links(page):
    return [
        Piece(page, line, token.attrGet("href") or token.attrGet("src"))
        for line, token in _inline_tokens(page)
        if token.type in ("link_open", "image")
    ]


def anchors(page):
    tokens, seen, found = _tokens(page), Counter(), set()
    for index, token in enumerate(tokens):
        if token.type == "heading_open":
            title = "".join(child.content for child in tokens[index + 1].children)
            slug = re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")
            found.add(f"{slug}-{seen[slug]}" if seen[slug] else slug)
            seen[slug] += 1
    return found


@cache
def _tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text("utf-8"))


def _inline_tokens(page):
    for token in _tokens(page):
        if token.type == "inline":
            yield from ((token.map[0] + 1, child) for child in token.children)
