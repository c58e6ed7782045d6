"""Rewrites the table of formats in support.md from the spec."""

from collections.abc import Iterator

from generated_pages import Page, listing, table

import blockquant_spec as spec


def format_paragraphs() -> Iterator[str]:
    def cells(element: spec.ElementFormat) -> list[str]:
        names = [name for name, each in spec.RECIPES.items() if each.element == element]
        defaults = listing(name for name in names if ":" not in name)
        return [repr(element), defaults, str(len(names))]

    yield "## Formats"
    yield (
        "Every kernel that quantizes or dequantizes blocks takes each format, in any "
        "[recipe](recipes.md), named or composed."
    )
    head = ["Elements", "Default recipes", "Named recipes"]
    yield table(head, map(cells, spec.FORMATS.values()), numbers=1)


PAGE = Page("support.md", format_paragraphs)

if __name__ == "__main__":
    PAGE.rewrite()
