"""A program as text, which saved models hold."""

import numpy as np
import pytest
from hypothesis import given

import blockquant_spec as spec
from blockquant_spec import ops
from blockquant_spec.fusion.evaluation import OPERATIONS
from blockquant_spec.fusion.program_text import OPERAND_COUNTS, program_from
from support.fusion_cases import any_primitive, functions


@given(functions)
def test_a_random_program_is_read_back(function):
    program = spec.trace(function, 3)
    assert program_from(program.text) == program


def test_every_opcode_and_nested_halves_are_read_back():
    assert set(OPERAND_COUNTS) == {"leaf", "constant", *OPERATIONS}
    for function in (any_primitive, lambda x, b: ops.glu(ops.reglu(x + b)), lambda: 1):
        program = spec.trace(function)
        assert program_from(program.text) == program


def test_version_1_keeps_its_meaning():
    """Saved models hold this text, so it is never to be edited."""
    text = "1;2;0.0,1.0,0.1,1.1;0 1;leaf 0,leaf 1,add 0 1,constant 0,maximum 2 3,leaf 2,leaf 3,"
    assert program_from(f"{text}add 5 6,multiply 4 7") == spec.trace(lambda x, b: ops.reglu(x + b))


@pytest.mark.parametrize(
    ("instruction", "function"),
    [
        ("constant 1069547520", lambda a, b, c: 1.5),
        ("negate 0", lambda a, b, c: -a),
        ("abs 0", lambda a, b, c: abs(a)),
        ("to_bfloat16 0", lambda a, b, c: ops.cast(a, "bfloat16")),
        ("to_float16 0", lambda a, b, c: ops.cast(a, "float16")),
        ("exp 0", lambda a, b, c: ops.exp(a)),
        ("tanh 0", lambda a, b, c: ops.tanh(a)),
        ("sigmoid 0", lambda a, b, c: ops.sigmoid(a)),
        ("add 0 1", lambda a, b, c: a + b),
        ("subtract 0 1", lambda a, b, c: a - b),
        ("multiply 0 1", lambda a, b, c: a * b),
        ("divide 0 1", lambda a, b, c: a / b),
        ("minimum 0 1", lambda a, b, c: ops.minimum(a, b)),
        ("maximum 0 1", lambda a, b, c: ops.maximum(a, b)),
        ("less 0 1", lambda a, b, c: a < b),
        ("less_equal 0 1", lambda a, b, c: a <= b),
        ("equal 0 1", lambda a, b, c: a == b),
        ("not_equal 0 1", lambda a, b, c: a != b),
        ("fma 0 1 2", ops.fma),
        ("where 0 1 2", ops.where),
    ],
)
def test_each_opcode_of_version_1_keeps_its_meaning(instruction, function):
    inputs = tuple(np.float32([[-1.001, 0, 2.3, 3], [0.7, 5, 2.3, -4], [9, 8, 7, 6]]))
    program = program_from(f"1;3;0,1,2;;leaf 0,leaf 1,leaf 2,{instruction}")
    assert (spec.evaluate(program, inputs) == spec.evaluate(function, inputs)).all()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "version is ''"),
        ("2;anything", "version is '2'; this release of blockquant reads version 1"),
        ("1;1;0;leaf 0", "3 fields"),
        ("1;-1;0;;leaf 0", "count of arguments is '-1'"),
        ("1;1;0;;", "0 instructions"),
        pytest.param("1;1;0;;leaf 0" + ",abs 0" * 128, "129 instructions", id="long"),
        ("1;1;0,0;;leaf 0", "more leaves than instructions"),
        ("1;1;1;;leaf 0", "argument is '1'"),
        ("1;1;0.2;0;leaf 0", "half is '2'"),
        ("1;1;0.1;0 x;leaf 0", "argument is 'x'"),
        ("1;1;0;;leaf 1", "operand of instruction 0 is '1'"),
        ("1;1;0;;leaf 0,abs 1", "operand of instruction 1 is '1'"),
        ("1;1;0;;leaf 0,constant 4294967296", "below 4294967296"),
        ("1;1;0;;leaf 0,add 0", "instruction 1 has 1 operands; expected 2"),
        ("1;1;0;;leaf 0,sqrt 0", "the opcode 'sqrt'"),
    ],
)
def test_a_malformed_text_is_refused(text, message):
    with pytest.raises(ValueError, match=message):
        program_from(text)
