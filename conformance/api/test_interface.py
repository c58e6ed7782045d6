"""What Python programs, scripts and saved graphs rely on only grows.

To record additions, run this file as a script. No line of interface.txt may ever change or go.
"""

import argparse
import base64
import dataclasses
import importlib
import inspect
import pickle
import re
import sys
from pathlib import Path

import numpy as np
import pytest

import blockquant as bq
import blockquant_spec as spec
from blockquant import checkpoints, cli, quality
from blockquant_spec._support import cast_arguments
from blockquant_spec._support.cast_arguments import CastOptions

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
    parameters = [
        parameter for parameter in parameters if parameter.kind is not parameter.VAR_KEYWORD
    ]
    required = [parameter.name for parameter in parameters if parameter.default is parameter.empty]
    yield f"{name}({', '.join(required)})"
    for position, parameter in enumerate(parameters):
        if parameter.default is not parameter.empty:
            place = "" if parameter.kind is parameter.KEYWORD_ONLY else f" at {position}"
            yield f"{name} takes {parameter.name}={parameter.default!r}{place}"


def module_lines(module):
    for name in module.__all__:
        value, full_name = getattr(module, name), f"{module.__name__}.{name}"
        if inspect.isfunction(value) or name in CONSTRUCTED:
            yield from function_lines(full_name, value)
        else:
            yield full_name


def python_lines():
    for module in (bq, spec, spec.ops, spec.testing, checkpoints, quality):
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
    for module in (importlib.import_module(f"blockquant.cli.{name}") for name in cli.COMMANDS):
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
            required = [
                argument.name for argument in schema.arguments if not argument.has_default_value()
            ]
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


def public_callables(module):
    """The functions and classes of a module, and the public methods of its own classes."""
    for name in module.__all__:
        value = getattr(module, name)
        if inspect.isfunction(value) or inspect.isclass(value):
            yield name, value
        if inspect.isclass(value) and value.__module__.startswith("blockquant."):
            methods = inspect.getmembers(value, inspect.isroutine)
            own = {key for key in vars(value) if not key.startswith("_")}
            yield from ((f"{name}.{key}", method) for key, method in methods if key in own)


@pytest.mark.parametrize(
    "module", ["blockquant", "blockquant.checkpoints", "blockquant.torch", "blockquant_spec"]
)
def test_help_describes_every_argument_and_result(module):
    missing = []
    for name, value in public_callables(pytest.importorskip(module)):
        text = inspect.cleandoc(value.__doc__ or "")
        if inspect.isclass(value):
            is_record = value.__module__.startswith("blockquant.") and dataclasses.is_dataclass(
                value
            )
            described, gives_a_result = (
                [*inspect.signature(value).parameters] if is_record else [],
                False,
            )
        else:
            signature = inspect.signature(value)
            described = [key for key in signature.parameters if key != "self"]
            gives_a_result = signature.return_annotation not in (None, "None")
        entries = re.findall(r"^    \**(\w+): \S", text, re.MULTILINE)
        missing += [f"{name}: {key}" for key in described if key not in entries]
        missing += [f"{name}: its result"] * (gives_a_result and "\nReturns:\n" not in text)
        missing += [f"{name}: a summary"] * (not text)
    assert missing == []


@pytest.mark.parametrize("function", [bq.quantize, bq.quantize_grouped, bq.quantize_fused])
def test_every_option_reaches_its_own_field_of_the_record(monkeypatch, function):
    """`quantize` fills the record by position, and the others by the arguments' names."""

    def stop(call, options, *_):
        raise StopIteration(options)

    monkeypatch.setattr(sys.modules[function.__module__], "Quantization", stop)
    given = {name: object() for name in CastOptions._fields} | {"stream": None, "threads": 3}
    x = np.ones((1, 1, 32), np.float32)
    with pytest.raises(StopIteration) as stopped:
        function(*((bq.ops.neg, x) if function is bq.quantize_fused else (x,)), **given)
    assert stopped.value.value._asdict() == given
    parameters = inspect.signature(function).parameters
    defaults = {name: parameters[name].default for name in CastOptions._field_defaults}
    assert defaults == CastOptions._field_defaults


@pytest.mark.parametrize(
    ("function", "keywords"),
    [
        (spec.quantize, cast_arguments.CastOne),
        (spec.quantize_grouped, cast_arguments.GroupPair),
        (bq.quantize, bq.casts._One),
        (bq.quantize_grouped, bq.casts._GroupPair),
        (bq.quantize_fused, bq.fusion._One),
        (bq.quantize_fused, bq.fusion._GroupPair),
    ],
)
def test_the_overloads_have_the_functions_keywords(function, keywords):
    parameters = inspect.signature(function).parameters.values()
    names = {parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY}
    assert names - {"cumulative"} <= keywords.__annotations__.keys() <= names


# The list in the test below, as the first release pickled it.
FIRST_PICKLE = """
gASV8gMAAAAAAABdlCiMEGJsb2NrcXVhbnQucGxhbnOUjARDYXJklJOUKYGUfZQojApjYXBhYmlsaXR5lEtajAdoYXNfdG1h
lIiMD211bHRpcHJvY2Vzc29yc5RLhIwQc2hhcmVkX3Blcl9ibG9ja5RKAIwDAHViaAGMBFBsYW6Uk5QpgZR9lCiMBmtlcm5l
bJSMBXRpbGVzlIwJdGlsZV9yb3dzlEtAjAl0aWxlX2NvbHOUTowHdGhyZWFkc5ROjBFjaHVua3NfcGVyX3RocmVhZJROjAx2
ZWN0b3JfYnl0ZXOUTowIdG1hX2xvYWSUiYwJdG1hX3N0b3JllE51YowTYmxvY2txdWFudC5kaXNwYXRjaJSMBktlcm5lbJST
lCmBlH2UKIwEbmFtZZSMDWFtYXhfcG9ydGFibGWUjAJvcJSMBGFtYXiUjAdiYWNrZW5klIwDY3B1lIwIcnVubmFibGWUiIwG
cmVhc29ulIwAlIwGbGltaXRzlGgkdWKMIWJsb2NrcXVhbnQuY2hlY2twb2ludHMuY29udmVyc2lvbpSMCkNvbnZlcnNpb26U
k5QpgZR9lCiMBmFjdGlvbpSMCXF1YW50aXplZJSMBnJlY2lwZZSMBW52ZnA0lIwGbGF5ZXJzlF2UjAJ1cJRhjAdza2lwcGVk
lH2UjAtub3JtLndlaWdodJSMBG5vcm2Uc4wFbm90ZXOUXZSMDHNvdXJjZV9ieXRlc5RLCIwNd3JpdHRlbl9ieXRlc5RLBHVi
jCFibG9ja3F1YW50LmNoZWNrcG9pbnRzLmluc3BlY3Rpb26UjApJbnNwZWN0aW9ulJOUKYGUfZQojAdkaWFsZWN0lIwIbW9k
ZWxvcHSUjAdmb3JtYXRzlH2UaC5LAXOMDW90aGVyX3RlbnNvcnOUSwKMBnNoYXJkc5RLAYwGbmJ5dGVzlEtAjAhmaW5kaW5n
c5RdlGg6jAdGaW5kaW5nlJOUKYGUfZQojARraW5klIwJbmFuX3NjYWxllIwEZmlsZZSMDWEuc2FmZXRlbnNvcnOUjAZ0ZW5z
b3KUjA53LndlaWdodF9zY2FsZZSMB21lc3NhZ2WUjBloYXMgMSBvZiBpdHMgNCBzY2FsZXMgTmFOlHViYXVijBJibG9ja3F1
YW50LmxpYnJhcnmUjBBVbnN1cHBvcnRlZEVycm9ylJOUjAlubyBrZXJuZWyUhZRSlGhUjAtEZXZpY2VFcnJvcpSTlIwJbm8g
bWVtb3J5lIWUUpSMI2Jsb2NrcXVhbnQuY2hlY2twb2ludHMudGVuc29yX2ZpbGVzlIwPQ2hlY2twb2ludEVycm9ylJOUjAdu
byBmaWxllIWUUpRlLg==
"""


def test_the_first_releases_pickles_load():
    finding = checkpoints.Finding(
        "nan_scale", "a.safetensors", "w.weight_scale", "has 1 of its 4 scales NaN"
    )
    records = [
        bq.Card.H100,
        bq.Plan(kernel="tiles", tile_rows=64, tma_load=False),
        bq.Kernel("amax_portable", "amax", "cpu", True, "", ""),
        checkpoints.Conversion("quantized", "nvfp4", ["up"], {"norm.weight": "norm"}, [], 8, 4),
        checkpoints.Inspection("modelopt", {"nvfp4": 1}, 2, 1, 64, [finding]),
    ]
    errors = [
        bq.UnsupportedError("no kernel"),
        bq.DeviceError("no memory"),
        checkpoints.CheckpointError("no file"),
    ]
    loaded = pickle.loads(base64.b64decode(FIRST_PICKLE))
    assert loaded[: len(records)] == records
    assert [(type(e), e.args) for e in loaded[len(records) :]] == [
        (type(e), e.args) for e in errors
    ]


def test_ops_offers_only_its_public_names():
    assert {name for name in vars(bq.ops) if not name.startswith("_")} == set(spec.ops.__all__)


if __name__ == "__main__":
    recorded = set(PINNED.read_text().splitlines()) if PINNED.exists() else set()
    recorded.update(line for lines in PARTS for line in lines())
    PINNED.write_text("".join(f"{line}\n" for line in sorted(recorded)))
