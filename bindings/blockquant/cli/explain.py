"""Name the recipe behind a file of quantized bytes, or say how they depart from the nearest.

FILE is safetensors or npz. It holds x, data, scales and perhaps tensor_scale and importance,
or else <case>.data, <case>.scales and so on for the cases of `blockquant vectors`.

The exit status is 0 if the recipe gives these bytes, 1 if not, and 2 if the files are unusable.
"""

import argparse
import json
from pathlib import Path

import blockquant_spec as spec
from blockquant_spec.casts.geometry import DIRECTIONS
from blockquant_spec.casts.layouts import SCALE_LAYOUTS
from blockquant_spec.oracle.interface import Answer, explain_cases

from .._io.vector_files import GIVEN_SCALES, Cases, read_cases
from .mismatch_map import plot_mismatches
from .plot import new_figure


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE", help="your kernel's outputs")
    parser.add_argument(
        "--vectors", type=Path, metavar="FILE", help="the file with the inputs, if it is another"
    )
    parser.add_argument("--recipe", metavar="NAME", help="(default: that of the vectors)")
    parser.add_argument(
        "--direction", choices=DIRECTIONS, help="(default: that of the vectors, or row)"
    )
    parser.add_argument(
        "--scale-layout", choices=SCALE_LAYOUTS, help="(default: that of the vectors, or any)"
    )
    parser.add_argument(
        "--strict", action="store_true", help="also fail on edge cases and on missing cases"
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")
    parser.add_argument(
        "--map", type=Path, metavar="FILE", help="draw the mismatches, as PNG, SVG or PDF"
    )


def run(args: argparse.Namespace) -> int:
    figure = None if args.map is None else new_figure("--map", args.map)
    outputs, metadata = read_cases(args.file)
    inputs, metadata = (outputs, metadata) if args.vectors is None else read_cases(args.vectors)
    answers, missing = _answers(args, inputs, outputs)
    name = args.recipe or metadata.get("recipe")
    if name is None:
        raise ValueError(f"{args.vectors or args.file} names no recipe; expected --recipe NAME")
    direction = args.direction or metadata.get("direction", "row")
    scale_layout = args.scale_layout or metadata.get("scale_layout")
    try:
        report = explain_cases(answers, missing, spec.recipe(name), direction, scale_layout)
    except TypeError as error:
        raise ValueError(str(error)) from None
    if figure is not None:
        plot_mismatches(figure, args.map, report)
    print(json.dumps(report.as_dict(), indent=2) if args.json else report)
    return 0 if report.matches and (report.is_complete or not args.strict) else 1


def _answers(
    args: argparse.Namespace, inputs: Cases, outputs: Cases
) -> tuple[dict[str, Answer], dict[str, str]]:
    answers, missing = {}, {}
    for case in inputs | outputs:
        prefix = f"{case}." if case else ""
        given, fields = inputs.get(case, {}), outputs.get(case, {})
        if "x" not in given:
            hint = "" if args.vectors else "; give the inputs with --vectors"
            raise ValueError(f"{args.vectors or args.file} has no {prefix}x{hint}")
        absent = [field for field in ("data", "scales") if field not in fields]
        if len(absent) == 2 and case:
            missing[case] = f"not in {args.file.name}"
        elif absent:
            raise ValueError(f"{args.file} has no {prefix}{absent[0]}")
        else:
            answers[case or "x"] = Answer(
                given["x"],
                (fields["data"], fields["scales"], fields.get("tensor_scale")),
                tuple((given | fields).get(name) for name in GIVEN_SCALES),
                (given | fields).get("importance"),
            )
    return answers, missing
