"""From evidence to a report: runs the search and puts what it finds into words."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._support.floats import ONE, Bytes
from ..casts import rules, scales
from ..casts.recipes import Recipe
from . import clusters, matching, search
from .evidence import Evidence, Mismatches, Sample
from .glosses import GLOSSES
from .hypotheses import Hypothesis, departure_of, family
from .report import AGREES, Departure, MismatchMap, Report
from .reproducer import number, reproducer
from .storage import NIBBLE_ORDERS, STRAY_LAYOUTS

_SYMPTOM_BLOCKS = 4096
_KINDS = {"amax": "an amax", "encode": "an encode factor", "decode": "a decode factor"}
# Two errors this close, as a share of the block's magnitudes, can change places in float32.
_NEAR_TIE = 2.0**-20


def diagnose(
    evidence: Sequence[Evidence],
    edge_cases: Sequence[Evidence] = (),
    refusals: Mapping[str, str] | None = None,
) -> Report:
    """Match recipes on `evidence`, then see whether that account holds on the edge cases too."""
    asked = evidence[0].geometry.recipe
    exact = matching.exact_recipes(evidence)
    names = {match.recipe.name for match in exact}
    none = Mismatches(np.zeros(evidence[0].grid, np.bool_), np.zeros(evidence[0].grid, np.uint8))
    report = Report(
        recipe=asked.name,
        recipes=[recipe.name for recipe in family(asked) if recipe.name in names],
        nearest=asked.name,
        scale_layout="",
        codes=sum(case.geometry.rows * case.geometry.cols for case in evidence),
        scales=sum(case.geometry.scale_lines * case.geometry.blocks for case in evidence),
        map=MismatchMap(evidence[0].name, evidence[0].geometry, none),
        refusals=dict(refusals or {}),
    )
    if report.matches:
        account = exact[0]
    else:
        finding = search.nearest(evidence, [asked] if exact else matching.candidates(evidence))
        account = _describe(report, evidence, finding, exact[0] if exact else None)
    report.scale_layout = account.layout
    report.edge_cases = {case.name: _edge_outcome(case, account) for case in edge_cases}
    if asked.tensor_rule and any(case.tensor_scale is None for case in evidence):
        report.notes.append("No tensor scale was given, so it was not compared.")
    if not exact:
        report.notes.extend(_matches_by_dtype(evidence))
    return report


def _describe(
    report: Report, evidence: Sequence[Evidence], finding: search.Finding, exact: Hypothesis | None
) -> Hypothesis:
    """Fill in how the bytes depart from the finding's base. Returns the best account of them."""
    account, base = finding.hypothesis, finding.hypothesis.base
    if exact and not finding.is_exact:
        account = exact._replace(base=base)
    # A stray layout is a departure, so the counts are those that a consumer would see.
    layouts = matching.common_layouts(evidence)
    accepted = [layout for layout in layouts if matching.is_accepted(layout, evidence[0])]
    keeps_layout = account.layout in (*accepted, "padded") or not accepted
    plain = Hypothesis(base, base, layout=account.layout if keeps_layout else accepted[0])
    is_plain = plain == finding.hypothesis
    found = finding.mismatches if is_plain else [case.compare(plain) for case in evidence]

    report.nearest = base.name
    report.departures = list(_departures(evidence, account))
    for case, mismatches in zip(evidence, found, strict=True):
        codes, scale_count = _counts(case, mismatches)
        report.differing_codes += codes
        report.differing_scales += scale_count

    is_explained = finding.is_exact or exact is not None
    shown = found if is_explained else finding.mismatches
    faulty = [pair for pair in zip(evidence, shown, strict=True) if pair[1].blocks.any()]
    if faulty:
        first, mismatches = faulty[0]
        expected = plain if is_explained else account
        report.reproducer = reproducer(first, expected, account, mismatches)
        report.map = MismatchMap(first.name, first.geometry, mismatches)
    if not is_explained:
        codes, scale_count = map(sum, zip(*(_counts(*pair) for pair in faulty), strict=True))
        detail = f"no known departure accounts for {codes:,} codes and {scale_count:,} scales"
        report.departures.append(Departure("unexplained", detail))
        for case, mismatches in faulty[:3]:
            prefix = f"{case.name}: " if len(evidence) > 1 else ""
            report.clusters += [prefix + text for text in _clusters(case, account, mismatches)]
        if account.recipe.searches and evidence[0].importance is None:
            report.notes.append("If the search was weighted, give its importance too.")
        if len(faulty) > 3:
            report.clusters.append("also in " + ", ".join(case.name for case, _ in faulty[3:]))
    elif not report.departures:
        detail = f"non_finite is {account.recipe.non_finite!r}, not {base.non_finite!r}"
        report.departures.append(Departure("scale_rule", detail))
    return account


def _counts(evidence: Evidence, mismatches: Mismatches) -> tuple[int, int]:
    stored_once = mismatches.scales[:: evidence.geometry.lines_per_scale]
    return int(mismatches.codes.sum(dtype=np.int64)), int(stored_once.sum())


def _departures(evidence: Sequence[Evidence], account: Hypothesis) -> Iterator[Departure]:
    base, recipe = account.base, account.recipe
    for field in account.changed_fields():
        yield Departure(
            departure_of(field, base),
            f"{field} is {getattr(recipe, field)!r}, not {getattr(base, field)!r}"
            + _meaning(field, recipe, base, _line_noun(evidence[0])),
        )
    if account.signed_amax:
        yield Departure("amax", "a block's amax is its largest value, not its largest magnitude")
    if account.unrounded:
        yield Departure(
            "scale_rounding", "the codes follow each block's scale before it was rounded"
        )
    if account.truncates:
        yield Departure(
            "rounding", "the elements are truncated toward zero, not rounded to nearest"
        )
    if not account.weighted:
        yield Departure("scale_choice", "the search ignores the importance")
    if detail := _tensor_scale_departure(evidence, account):
        yield Departure("tensor_scale", detail)
    if account.inverted:
        yield Departure("scale_rule", "the stored scale is the multiplier, not its reciprocal")
    if account.zero_block is not None and (account.zero_block or not account.offset):
        yield Departure("scale_rule", f"an all-zero block stores {account.zero_block:#04x}")
    if account.offset:
        part = "exponent" if base.scale_format == "float32" else "byte"
        codes = "follow that scale" if account.rescaled else "were made with the right scale"
        detail = f"each scale's {part} is off by {account.offset:+}, and the codes {codes}"
        yield Departure("scale_bias", detail)
    if account.order != "low_first":
        yield Departure("nibble_order", NIBBLE_ORDERS[account.order])
    if account.layout in STRAY_LAYOUTS:
        name = "padding" if account.layout == "padded" else "scale_layout"
        yield Departure(name, STRAY_LAYOUTS[account.layout][1])
    elif not matching.is_accepted(account.layout, evidence[0]):
        claimed = evidence[0].options.scale_layout
        yield Departure("scale_layout", f"the layout is {account.layout!r}, not {claimed!r}")
    for detail in _dirty_padding(evidence, account):
        yield Departure("padding", detail)


def _line_noun(evidence: Evidence) -> str:
    return "row" if evidence.geometry.direction == "row" else "column"


def _meaning(field: str, recipe: Recipe, base: Recipe, line: str) -> str:
    """Say what a change of this field does."""
    if field in GLOSSES:
        found, wanted = (GLOSSES[field][getattr(each, field)] for each in (recipe, base))
        return f": it should {wanted}, but seems to {found}"
    if field == "candidates":
        return f": each block takes {_choice(recipe)}, and should take {_choice(base)}"
    if field == "norm":
        return f": the candidates are compared by the sum of their {recipe.norm} errors"
    if field == "bound":
        return f": g is {recipe.full_range:g} / amax, and should be {base.full_range:g} / amax"
    if field == "per_line":
        scopes = ["one tensor scale for the whole tensor", f"a tensor scale for each {line}"]
        return f": there is {scopes[recipe.per_line]}, and there should be {scopes[base.per_line]}"
    return ""


def _choice(recipe: Recipe) -> str:
    if recipe.searches:
        window = rules.CANDIDATES[recipe.candidates]
        return f"the best scale from {-window[0]} codes below the rule's to {window[-1]} above"
    if recipe.candidates == "4over6":
        return "the better of the scales that bring its amax to 6 and to 4"
    return "the scale rule's scale and tries no other"


def _dirty_padding(evidence: Sequence[Evidence], account: Hypothesis) -> Iterator[str]:
    count = sum(case.scales.dirty_padding(account.layout) for case in evidence)
    if count and account.layout != "padded":
        yield f"{count:,} padding entries of the scales are not zero"
    if count := sum(case.codes.dirty_padding(account.order) for case in evidence):
        yield f"{count:,} rows of data end in spare bits that are not zero"


def _tensor_scale_departure(evidence: Sequence[Evidence], account: Hypothesis) -> str | None:
    recipe = account.recipe
    if account.tensor_source == "one":
        return "the blocks were scaled with a tensor factor of 1, that is, in one level"
    odd = next((case for case in evidence if case.tensor_scale_differs(recipe)), None)
    if odd is None or (own := odd.tensor(recipe)) is None:
        return None
    kind = str(recipe.tensor_scale_kind)
    seen, expected = np.broadcast_arrays(np.atleast_1d(odd.tensor_scale), own.stored)
    lines = np.flatnonzero(seen != expected)
    stored = f"{number(seen[lines[0]])} is stored, where {number(expected[lines[0]])} is expected"
    if len(seen) > 1:
        noun = _line_noun(odd)
        stored = f"{len(lines):,} of {len(seen):,} {noun}s differ; for {noun} {lines[0]}, {stored}"
        if account.tensor_source == "stored":
            return f"{stored}, and the blocks follow what is stored"
    if account.tensor_source == "stored":
        argument = "amax" if kind == "amax" else f"{kind}_scale"
        return (
            f"{stored}, and the blocks follow it as {_KINDS[kind]}; if it was chosen on purpose, "
            f"pass it as {argument}, with a recipe that stores {_KINDS[kind]}"
        )
    for other, value in (("encode", own.encode), ("decode", own.decode), ("amax", odd.tensor_amax)):
        if other != kind and np.allclose(odd.tensor_scale, value, rtol=2**-6, atol=0):
            return f"{stored}: that is {_KINDS[other]}, not {_KINDS[kind]}"
    return f"{stored}, although the blocks follow the expected one"


def _clusters(evidence: Evidence, account: Hypothesis, mismatches: Mismatches) -> list[str]:
    wrong = mismatches.blocks
    found = clusters.locations(wrong, evidence.geometry)
    flat = wrong.ravel()
    for text, group in (
        ("that hold NaN or Inf", evidence.non_finite),
        ("outside the ordinary range", ~evidence.ordinary),
        ("of zeros", evidence.amax == 0),
    ):
        if group[flat].all():
            found.append(f"only in blocks {text}")
            break
    if not found:
        found.append(f"in {int(wrong.sum()):,} of {wrong.size:,} blocks, in no pattern of places")
    if not mismatches.codes.any():
        found.append("in scales only")
    elif not mismatches.scales.any():
        found.append("in codes only")
    sample = Sample(evidence, search.spread(flat, _SYMPTOM_BLOCKS))
    basis = " (judged on a sample)" if wrong.sum() > _SYMPTOM_BLOCKS else ""
    return found + [text + basis for text in _symptoms(sample, account)]


def _symptoms(sample: Sample, account: Hypothesis) -> Iterator[str]:
    """What the wrong codes of these blocks have in common."""
    recipe, evidence = account.recipe, sample.evidence
    wrong_scales, wrong = sample.compare(account)
    observed, bits = sample.observed_codes(account.order), sample.observed_scales(account.layout)
    if wrong_scales.any():
        tensor = sample.tensor(recipe, account.tensor_source)
        stored = bits.view(np.float32) if recipe.scale_format == "float32" else bits
        factor = ONE / scales.decoded_scales(recipe, stored, tensor.stored if tensor else ONE)
        multiplies = recipe.replace(apply="x*(g/s)") if recipe.tensor_rule else recipe
        if (sample.expected_codes(multiplies, factor) != observed).sum() * 20 < wrong.sum():
            yield "in the choice of scales: the codes suit the observed scales"
        if recipe.candidates != "one" and not recipe.square and _are_near_ties(sample, account):
            yield (
                "only where the observed scale's error is the best one's to within rounding, as "
                "from another tie rule or order of summation"
            )
    if wrong.sum() < 8:
        return
    lanes = np.flatnonzero(wrong.any(axis=0))
    width = min(recipe.block, evidence.geometry.length)
    if len(lanes) <= width // 2 and wrong.sum() > 8 * len(lanes):
        yield f"only at positions {', '.join(map(str, lanes))} within a block"
    seen = observed[wrong]
    if (seen == seen[0]).all():
        yield f"where every wrong code is {seen[0]:#x}, as in memory that was never written"
    elif not wrong_scales.any() and seen.max() < len(recipe.element.values):
        expected = sample.expected_codes(recipe, sample.expected_scales(account)[1])[wrong]
        gain = np.abs(recipe.element.decode(seen)) - np.abs(recipe.element.decode(expected))
        if (gain < 0).all():
            yield "where every wrong code is too near zero, as from truncation"


def _are_near_ties(sample: Sample, account: Hypothesis) -> bool:
    """Whether each block's observed bytes leave about the error that the expected ones do."""
    recipe, x = account.recipe, sample.x.astype(np.float64)
    tensor, weights = sample.tensor(recipe, account.tensor_source), sample.importance(account)
    if weights is not None:
        weights = np.where(weights.any(axis=1, keepdims=True), weights, ONE)

    def total(differences: NDArray[Any]) -> NDArray[Any]:
        terms = rules.NORM[recipe.norm](differences)
        return np.asarray((terms if weights is None else terms * weights).sum(axis=1))

    def error(stored: NDArray[Any], codes: Bytes) -> NDArray[Any]:
        scale = scales.decoded_scales(recipe, stored, tensor.stored if tensor else ONE)
        values = recipe.element.values.take(codes, mode="clip")
        return total(values * scale[:, np.newaxis].astype(np.float64) - x)

    stored, factor = sample.expected_scales(account)
    best = error(stored, sample.expected_codes(recipe, factor))
    seen = error(sample.observed_scales(account.layout), sample.observed_codes(account.order))
    return bool((np.abs(seen - best) <= _NEAR_TIE * total(x)).all())


def _edge_outcome(evidence: Evidence, account: Hypothesis) -> str:
    if account.layout not in evidence.scales.layouts or account.order not in evidence.codes.orders:
        return "stored in another way than the other cases"
    if account.tensor_source == "stored" and evidence.tensor_scale is None:
        return "has no tensor scale, unlike the other cases"
    codes, scale_count = _counts(evidence, evidence.compare(account))
    faults = list(_dirty_padding([evidence], account))
    if codes or scale_count:
        faults.insert(0, f"{codes:,} codes and {scale_count:,} scales differ")
    if account.tensor_source == "own" and evidence.tensor_scale_differs(account.recipe):
        faults.append("the tensor scale differs")
    return "; ".join(faults) or AGREES


def _matches_by_dtype(evidence: Sequence[Evidence]) -> Iterator[str]:
    """Match each input dtype alone. A kernel that converts its input is right on only one."""
    dtypes = dict.fromkeys(case.dtype.name for case in evidence)
    for dtype in dtypes if len(dtypes) > 1 else ():
        if exact := matching.exact_recipes([case for case in evidence if case.dtype.name == dtype]):
            names = ", ".join(match.recipe.name for match in exact)
            yield f"On {dtype} input alone, the bytes are those of {names}."
