"""The page of each finding. They are the sections of findings.md."""

import functools
from collections.abc import Iterator
from importlib import resources

from requant.report.layout import wrap
from requant.support.errors import unknown_name


def source() -> str:
    return resources.files("requant.report").joinpath("findings.md").read_text(encoding="utf-8")


@functools.cache
def pages() -> dict[str, str]:
    """Markdown by code. The first paragraph of a page sums it up."""
    sections = [section.partition("\n") for section in source().split("\n## ")[1:]]
    return {code: text.strip() for code, _, text in sections}


def headline(code: str) -> str:
    return " ".join(pages().get(code, "").split("\n\n")[0].split())


def page_lines(code: str) -> Iterator[str]:
    if code not in pages():
        raise unknown_name("finding", code, pages(), "`requant explain` lists them; a tensor needs its model first")
    yield code
    for position, part in enumerate(pages()[code].split("```")):
        if position % 2:
            yield from ["", *(f"    {line}".rstrip() for line in part.splitlines()[1:])]
            continue
        for paragraph in filter(str.strip, part.split("\n\n")):
            yield from ["", *wrap(" ".join(paragraph.replace("**", "").split()))]


def index_lines() -> Iterator[str]:
    width = max(map(len, pages())) + 2
    for code in sorted(pages()):
        yield from wrap(headline(code), code.ljust(width))
