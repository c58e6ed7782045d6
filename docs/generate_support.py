"""Rewrites the tables of support.md from the kernel tables and the spec.

A library holds the kernels of one architecture, so the tables are read from their sources. That
takes a C preprocessor, and no cross compiler or nvcc.
"""

import os
import re
import shlex
import subprocess
import tempfile
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

from generated_pages import Page, listing, table

import blockquant_spec as spec

NATIVE = Path(__file__).resolve().parents[1] / "native"
RUN, EMULATED, COMPILED = "run", "run under emulation", "compiled, not run"

# Where the conformance suite has passed. Any other target is compiled, not run.
STATES = {
    **dict.fromkeys(["portable", "avx2", "avx512", "vnni", "sm_90"], RUN),
    **dict.fromkeys(["neon", "dotprod"], EMULATED),
}


class Card(NamedTuple):
    target: str
    family: str
    conversions: str
    has_tma: bool = True


CARDS = [
    Card("sm_80 to sm_89", "Ampere, Ada", "As sm_90, but FP8 is in software before sm_89", False),
    Card("sm_90", "Hopper", "FP8 in hardware, FP6 through FP8, FP4 by multiply-adds"),
    Card("sm_100a, sm_103a, sm_120a", "Blackwell", "FP8, FP6, FP4 and E8M0 in hardware"),
]


class Isa(NamedTuple):
    name: str
    architecture: str
    base: str
    features: str


class Row(NamedTuple):
    name: str
    op: str
    needs: str  # an instruction set, or whatever follows the op in a CUDA row


@cache
def preprocessed(source: str, architecture: str) -> str:
    """`source` as a compiler for that architecture sees it, with empty system headers."""
    texts = [path.read_text("utf-8") for path in NATIVE.rglob("*.[ch]")]
    with tempfile.TemporaryDirectory() as folder:
        for name in set(re.findall(r"#include <(.+?)>", "".join(texts))):
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).touch()
        flags = ["-E", "-P", "-undef", "-nostdinc", f"-D__{architecture}__", "-I", folder]
        command = [*shlex.split(os.environ.get("CC", "cc")), *flags, "-x", "c", "-"]
        text = subprocess.check_output(command, input=source, cwd=NATIVE, text=True)
    return re.sub(r'"\s*"(?!,)', "", text)  # joins adjacent string literals


def architectures() -> list[str]:
    return re.findall(r"defined\(__(\w+)__\)", (NATIVE / "cpu/isas/table.h").read_text("utf-8"))


def isas() -> list[Isa]:
    source = (
        '#include "cpu/isas/table.h"\n'
        "#define ROW(name, base, lanes, products, tiles, flags, features, test)"
        " name base features,\n"
        "BQ_SIMD_ISAS(ROW)\n"
    )
    return [Isa("portable", "any little-endian", "", "")] + [
        Isa(name, each, base, features)
        for each in architectures()
        for name, base, features in re.findall(r'(\w+) (\w+) "(.*?)",', preprocessed(source, each))[
            ::-1
        ]
    ]


def cpu_rows(architecture: str) -> list[Row]:
    text = preprocessed('#include "cpu/table.c"\n', architecture)
    found = re.findall(r'\.name = "(\w+)",\s*\.op = "(\w+)",\s*(?:\.needs = BQ_ISA_(\w+))?', text)
    return [Row(name, op, isa or "portable") for name, op, isa in found]


def cuda_rows() -> list[Row]:
    text = (NATIVE / "gpu/table.cu").read_text("utf-8")
    return [Row(*each) for each in re.findall(r'row\(\s*"(\w+)",\s*"(\w+)",\s*([^,)]+)', text)]


def state(target: str) -> str:
    return STATES.get(target, COMPILED)


def cpu_paragraphs() -> Iterator[str]:
    sets = isas()
    kernels: dict[str, list[str]] = {each.name: [] for each in sets}
    tiles: dict[str, dict[str, dict[str, list[str]]]] = {}
    for name, _, isa in dict.fromkeys(row for each in architectures() for row in cpu_rows(each)):
        stem = name.removesuffix(f"_{isa}")
        if tuned := re.fullmatch(r"mmt4d_(\w+)_(\d+)x(\d+x\d+)", stem):
            types, m0, rest = tuned.groups()
            tiles.setdefault(isa, {}).setdefault(types, {}).setdefault(rest, []).append(m0)
            stem = "mmt4d_<types>_<tile>"
        kernels[isa].append(stem)

    def needs(isa: Isa) -> str:
        features = isa.features.replace(" or ", " and ")
        return features if isa.base in ("", "portable") else f"`{isa.base}`, and {features}"

    yield "## CPUs"
    yield table(
        ["Instruction set", "Architecture", "Needs", "State"],
        ([f"`{each.name}`", each.architecture, needs(each), state(each.name)] for each in sets),
    )
    yield "A kernel's name ends in its instruction set, as in `quantize_avx2`."
    yield table(
        ["Kernel", *(f"`{isa}`" for isa in kernels)],
        (
            [f"`{stem}`", *(state(isa) * (stem in own) for isa, own in kernels.items())]
            for stem in dict.fromkeys(stem for own in kernels.values() for stem in own)
        ),
    )
    yield "The tuned tiles of [mmt4d](mmt4d.md#tiles), as M0 x N0 x K0:"
    all_types = list(dict.fromkeys(types for own in tiles.values() for types in own))

    def sizes(heights: dict[str, list[str]]) -> str:
        return ", ".join(f"{{{','.join(m0)}}}x{rest}" for rest, m0 in heights.items())

    yield table(
        ["Instruction set", *(f"`{types}`" for types in all_types)],
        (
            [f"`{isa}`", *(sizes(tiles[isa].get(types, {})) for types in all_types)]
            for isa in kernels
            if isa in tiles
        ),
    )


def cuda_paragraphs() -> Iterator[str]:
    def cell(row: Row, card: Card) -> str:
        return state(card.target) if card.has_tma or "kNeedsTma" not in row.needs else ""

    yield "## GPUs"
    yield table(
        ["Target", "Cards", "Conversions", "State"],
        ([each.target, each.family, each.conversions, state(each.target)] for each in CARDS),
    )
    yield table(
        ["Kernel", *(each.target for each in CARDS)],
        ([f"`{row.name}`", *(cell(row, card) for card in CARDS)] for row in cuda_rows()),
    )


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


PAGE = Page("support.md", lambda: [*cpu_paragraphs(), *cuda_paragraphs(), *format_paragraphs()])

if __name__ == "__main__":
    PAGE.rewrite()
