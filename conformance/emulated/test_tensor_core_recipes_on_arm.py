"""The tensor-core recipes again, on the aarch64 kernels under qemu."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import blockquant as bq
from support.products import tensor_core_cases
from support.products.product_cases import FLOAT_TYPES

pytestmark = pytest.mark.usefixtures("arm")


@pytest.mark.parametrize("recipe", tensor_core_cases.RECIPES)
@settings(max_examples=max(settings().max_examples // 5, 5))
@given(data=st.data())
def test_any_operands(recipe, data):
    tensor_core_cases.check_a_random_product(recipe, data, most_products=100_000)


@pytest.mark.parametrize(
    ("recipe", "name"), [("sm90", "mxfp8"), ("sm100:mx", "mxfp8_e5m2"), ("sm100:mx", "mxfp4")]
)
def test_every_exponent(recipe, name):
    assert "matmul_tensor_core_neon" in [kernel.name for kernel in bq.kernels()]
    tensor_core_cases.check_every_exponent(recipe, name, step=5)


@pytest.mark.parametrize("dtype", FLOAT_TYPES[:2], ids=str)
def test_16_bit_values(dtype):
    tensor_core_cases.check_every_16_bit_value(dtype, step=16)
