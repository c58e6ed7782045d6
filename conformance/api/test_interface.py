"""What Python programs, scripts and saved graphs rely on only grows.

To record additions, run this file as a script. No line of interface.txt may ever change or go.
"""

import argparse
import dataclasses
import inspect
from pathlib import Path

import numpy as np
import pytest

import blockquant as bq
import blockquant_spec as spec
from blockquant import checkpoints, cli

PINNED = Path(__file__).parents[1] / "interface.txt"

# Only the library constructs the other classes.
CONSTRUCTED = ("Card", "Int4Weights", "Plan", "Quantized", "Recipe")
DESCRIBED = "recipe shape direction scale_layout hadamard_signs tensor_scale_kind"
RESULT = f"{DESCRIBED} data scales tensor_scale unquantized dbias"
ATTRIBUTES = {
    "Quantized": f"{RESULT} codes packed nbytes",
    "Grouped": f"{RESULT} data_offsets scale_offsets member_rows member_cols status check_status",
    "Int4Weights": "shape group_size data scales zeros nbytes save load",
}


def function_lines(name, function):
    """A new argument adds a line, as long as it has a default and moves no other."""
    parameters = inspect.signature(function).parameters.values()
    parameters = [each for each in parameters if each.kind is not each.VAR_KEYWORD]
    yield f"{name}({', '.join(each.name for each in parameters if each.default is each.empty)})"
    for position, each in enumerate(parameters):
        if each.default is not each.empty:
            place = "" if each.kind is each.KEYWORD_ONLY else f" at {position}"
            yield f"{name} takes {each.name}={each.default!r}{place}"


def module_lines(module):
    for name in module.__all__:
        value, full_name = getattr(module, name), f"{module.__name__}.{name}"
        if inspect.isfunction(value) or name in CONSTRUCTED:
            yield from function_lines(full_name, value)
        else:
            yield full_name


def python_lines():
    for module in (bq, spec, spec.ops, spec.testing, checkpoints):
        yield from module_lines(module)


def recipe_lines():
    for name, recipe in spec.RECIPES.items():
        fields = [
            f"{field.name}={getattr(recipe, field.name)}"
            for field in dataclasses.fields(recipe)[1:]
            if getattr(recipe, field.name) != field.default
        ]
        yield f"recipe {name}: {', '.join(fields)}"


def command_lines():
    for module in cli.COMMANDS:
        parser = argparse.ArgumentParser(add_help=False)
        module.add_arguments(parser)
        for action in parser._actions:
            for flag in action.option_strings or [action.dest]:
                yield f"command {module.__name__.rpartition('.')[2]} {flag}"


def torch_lines():
    """An exported graph holds calls of these schemas."""
    torch = pytest.importorskip("torch")
    yield from module_lines(pytest.importorskip("blockquant.torch"))
    for schema in torch._C._jit_get_all_schemas():
        if schema.name.startswith("blockquant::"):
            required = [each.name for each in schema.arguments if not each.has_default_value()]
            yield f"operator {schema.name}({', '.join(required)})"


PARTS = {
    python_lines: lambda line: line.startswith("blockquant") and not PARTS[torch_lines](line),
    recipe_lines: lambda line: line.startswith("recipe "),
    command_lines: lambda line: line.startswith("command "),
    torch_lines: lambda line: line.startswith(("blockquant.torch.", "operator ")),
}


@pytest.mark.parametrize("lines", PARTS)
def test_the_interface_only_grows(lines):
    pinned, current = set(filter(PARTS[lines], PINNED.read_text().splitlines())), set(lines())
    assert not pinned - current, "these have changed, which breaks existing programs"
    assert not current - pinned, "these are new, and need recording in interface.txt"


def test_results_keep_their_attributes():
    x = np.ones((1, 32), np.float32)
    for result in (
        bq.quantize(x, "nvfp4"),
        bq.quantize_grouped(x[None], "nvfp4"),
        bq.quantize_int4(x),
    ):
        names = ATTRIBUTES[type(result).__name__].split()
        assert [name for name in names if not hasattr(result, name)] == []


def test_ops_offers_only_its_public_names():
    assert {name for name in vars(bq.ops) if not name.startswith("_")} == set(spec.ops.__all__)


if __name__ == "__main__":
    recorded = set(PINNED.read_text().splitlines()) if PINNED.exists() else set()
    recorded.update(line for lines in PARTS for line in lines())
    PINNED.write_text("".join(f"{line}\n" for line in sorted(recorded)))
