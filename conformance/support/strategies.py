"""Hypothesis strategies for recipes, options, shapes and buffer placements."""

import numpy as np
from hypothesis import strategies as st

import blockquant_spec as spec
from blockquant_spec.casts.recipes import CHOICES, SCALE_RULES
from support import cases

DIRECTIONS = [
    "row",
    "col",
    "transpose",
    ("row", "col"),
    ("row", "transpose"),
    ("transpose", "row"),
    ("col", "transpose"),
]
DEFAULT_RECIPES = [spec.recipe(name) for name in ("mxfp8", "nvfp4", "mxfp4", "fp8_1x128")]

dtypes = st.sampled_from(cases.DTYPES)
seeds = st.integers(0, 2**32)
flavours = st.sampled_from(["mixed", "normal", "bits"])
threads = st.sampled_from([None, 1, 2, 5])
offsets = st.sampled_from([0, 0, 0, 1, 2, 3, 4, 8, 16])
gaps = st.sampled_from([0, 0, 0, 1, 2, 8, 14, 64])

# Sizes at, under and over each multiple at which some kernel changes its path.
sizes = st.one_of(
    st.integers(0, 40),
    st.builds(
        lambda multiple, change: multiple + change,
        st.sampled_from([16, 32, 64, 96, 128, 256, 384, 512]),
        st.sampled_from([0, 0, 0, 0, -1, 1, 8, 16]),
    ),
    st.integers(0, 300),
)


@st.composite
def composed_recipes(draw):
    fields = {field: draw(st.sampled_from(accepted)) for field, accepted in CHOICES.items()}
    if SCALE_RULES[fields["scale_rule"]] == "e4m3":
        for field in ("tensor_rule", "apply"):
            fields[field] = draw(st.sampled_from(CHOICES[field][1:]))
    else:
        fields |= {"tensor_rule": None, "apply": "x*m", "min_scale": 0.0, "zero_scale": "keep"}
        fields |= {"bound": 448, "per_line": False}
    if draw(st.integers(0, 2)) or SCALE_RULES[fields["scale_rule"]] == "float32":
        fields |= {"candidates": "one", "per_line": False}
    elif fields["candidates"] == "4over6" and not fields["tensor_rule"]:
        fields["candidates"] = "-4..1"
    if fields["candidates"] == "one":
        fields["norm"] = "squared"
    if fields["candidates"] != "one" or fields["per_line"]:
        fields |= {"element": spec.E2M1, "block": draw(st.sampled_from([16, 32]))}
        fields["square"] &= fields["block"] == 16 and not fields["per_line"]
    if fields["candidates"] == "4over6" or fields["per_line"]:
        fields["tensor_rule"] = "amax"
    return spec.Recipe("composed", **fields)


recipes = st.one_of(
    st.sampled_from(DEFAULT_RECIPES), st.sampled_from(cases.DISTINCT_RECIPES), composed_recipes()
)


def scale_layouts(recipe):
    if recipe.scale_format == "float32":
        return ["linear", "mn_major"]
    return ["linear", "128x4", "8x4", "amd"]


def as_tuple(value):
    return value if isinstance(value, tuple) else (value,)


@st.composite
def options(draw, recipe):
    """Any valid keyword arguments of quantize."""
    direction = draw(st.sampled_from(DIRECTIONS))
    chosen = {"direction": direction, "scale_layout": draw(st.sampled_from(scale_layouts(recipe)))}
    if draw(st.integers(0, 3)) == 3:
        chosen["hadamard"] = draw(st.sampled_from([direction, *as_tuple(direction)]))
        chosen["hadamard_signs"] = draw(st.sampled_from([0xD7E8, 0, 0xFFFF, 0x1234]))
    if draw(st.integers(0, 2)) == 2:
        positions = st.sampled_from([0, 16, 4096, 2**31])
        by_row = direction == "row"
        chosen |= {
            "rounding": "stochastic",
            "seed": draw(st.integers(0, 2**64 - 1)),
            "offset": draw(st.sampled_from([0, 1, 2**32 + 5, 2**44 - 1])),
            "origin": (draw(positions) + 3 * by_row, draw(positions)),
            "member": draw(st.sampled_from([0, 1, 2**18])),
        }
    if cases.takes_amax(recipe) and draw(st.booleans()):
        kind = recipe.tensor_scale_kind
        argument = draw(st.sampled_from(["amax", "amax" if kind == "amax" else f"{kind}_scale"]))
        numbers = [1.0, cases.AWKWARD_AMAX, 3e-4, 2.0**-126, 3e38]
        values = st.sampled_from(numbers + [0.0, 1e-44, float("inf")] * (argument == "amax"))
        one_each = isinstance(direction, tuple) and draw(st.booleans())
        chosen[argument] = (draw(values), draw(values | st.none())) if one_each else draw(values)
    return chosen


def fit_to_hadamard(rows, cols, chosen):
    """Round each transformed axis down to a multiple of 16."""
    transformed = set(as_tuple(chosen.get("hadamard", ())))
    rows -= rows % 16 if transformed - {"row"} else 0
    cols -= cols % 16 if "row" in transformed else 0
    return rows, cols


GROUP_KINDS = ["uniform", "rows", "cols", "packed rows", "packed cols", "both"]


member_sizes = st.one_of(st.just(0), st.integers(0, 40), sizes.filter(lambda n: n < 300))


@st.composite
def groups(draw, kind):
    """x, a recipe, the options, and the members as separate matrices."""
    may_be_per_line = kind in ("uniform", "rows", "cols")
    recipe = draw(recipes.filter(lambda recipe: may_be_per_line or not recipe.per_line))
    chosen = draw(options(recipe))
    count = draw(st.integers(0, 6))
    common = fit_to_hadamard(draw(member_sizes), draw(member_sizes), chosen)
    rows_vary, cols_vary = ("rows" in kind or kind == "both"), ("cols" in kind or kind == "both")
    shapes = [
        fit_to_hadamard(
            draw(member_sizes) if rows_vary else common[0],
            draw(member_sizes) if cols_vary else common[1],
            chosen,
        )
        for _ in range(count)
    ]
    dtype, seed, flavour = map(draw, (dtypes, seeds, flavours))
    members = [cases.random_values(s, dtype, seed + i, flavour) for i, s in enumerate(shapes)]

    # Whatever lies past the last member must affect nothing.
    spare, junk = draw(st.sampled_from([0, 1, 130])), draw(st.sampled_from([np.nan, np.inf, 6e4]))
    if kind == "uniform":
        x = np.array(members, dtype).reshape(count, *common)
    elif kind == "rows":
        x = np.concatenate([*members, np.full((spare, common[1]), junk, dtype)])
    elif kind == "cols":
        x = np.concatenate([*members, np.full((common[0], spare), junk, dtype)], axis=1)
    else:
        x = np.concatenate([*(m.ravel() for m in members), np.full(spare, junk, dtype)])

    chosen["cumulative"] = draw(st.booleans())
    index_type = draw(st.sampled_from([np.int32, np.int64]))
    for axis, (argument, varies) in enumerate(
        [("group_rows", rows_vary), ("group_cols", cols_vary)]
    ):
        lengths = [shape[axis] for shape in shapes]
        if varies:
            chosen[argument] = np.array(
                np.cumsum(lengths) if chosen["cumulative"] else lengths, index_type
            )
        elif kind.startswith("packed"):
            chosen[argument] = common[axis]
    if isinstance(chosen.get("amax"), float) and draw(st.booleans()):
        chosen["amax"] = np.arange(count, dtype=np.float32) * np.float32(1.3)
    return x, recipe, chosen, members
