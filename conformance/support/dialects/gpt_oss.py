"""gpt-oss's cases."""

import blockquant_spec as spec

from . import EXPERTS, Case, named, turned, weights


def experts(hidden, inner):
    source, tensors, values = {}, {}, {}
    for name, shape in (
        ("gate_up_proj", (3, 2 * inner, hidden)),
        ("down_proj", (3, hidden, inner)),
    ):
        x, bias = weights(*shape), named(EXPERTS, **{f"{name}_bias": weights(*shape[:2])})
        q = spec.quantize(x, "mxfp4:triton-ref")
        source |= bias | {f"{EXPERTS}.{name}": turned(x)}
        values |= bias | {f"{EXPERTS}.{name}": turned(spec.dequantize(q))}
        tensors |= bias | {f"{EXPERTS}.{name}_blocks": q.data.reshape(*shape[:2], -1, 16)}
        tensors[f"{EXPERTS}.{name}_scales"] = q.scales.reshape(*shape[:2], -1)
    section, config = {"quant_method": "mxfp4"}, {"model_type": "gpt_oss"}
    name = f"{hidden} by {inner}"
    return Case(name, {"mxfp4": 2}, tensors, values, section, config, recipe="mxfp4", source=source)


# In both, one of the stacks is square.
CASES = [experts(64, 64), experts(64, 32)]
