"""The fewest departures from a recipe that account for some bytes.

Hypotheses compete on a small sample of blocks. The winner is compared with every block, and the
blocks that refute it join the sample, until a winner survives or nothing better turns up.
"""

import itertools
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._support.floats import Floats
from ..casts.recipes import CHOICES, SCALE_RULES, TENSOR_RULES, Recipe
from .evidence import Evidence, Mismatches, Sample, with_offset
from .hypotheses import Hypothesis
from .matching import common_layouts, is_accepted, rounding_fields

MOST_CHANGES = 3  # to the arithmetic; departures in storage come on top
# Scales that are chosen by their error take many times as long to predict, so they get fewer.
MOST_CHANGES_TO_CHOSEN_SCALES = 2
_FIRST_SAMPLE = 8192  # elements
_COUNTEREXAMPLES = 32  # blocks that join the sample in one round
_ROUNDS = 24
# Once this many elements have been compared, only an exact hypothesis earns another round.
_MAX_COMPARED = 1 << 26
# A departure that leaves mismatches must divide their number by this much, or it is a guess.
_EVIDENCE_PER_DEPARTURE = 8

Changes = tuple[tuple[str, Any], ...]
Score = tuple[bool, int]


class Finding(NamedTuple):
    """A hypothesis, with the mismatches that it leaves."""

    hypothesis: Hypothesis
    mismatches: list[Mismatches]  # one for each tensor

    @property
    def is_exact(self) -> bool:
        return not any(found.blocks.any() for found in self.mismatches)


def nearest(evidence: Sequence[Evidence], bases: Sequence[Recipe]) -> Finding:
    """Return the best hypothesis that starts from one of `bases`. A tie goes to the earlier one."""
    # Outside the ordinary range the libraries follow no recipe, so those blocks are not scored.
    any_ordinary = any(case.ordinary.any() for case in evidence)
    voters = [case.ordinary | (not any_ordinary) for case in evidence]
    chosen = [np.empty(0, np.intp) for _ in evidence]
    first = next(index for index, votes in enumerate(voters) if votes.any())
    chosen[first] = spread(voters[first], _FIRST_SAMPLE // bases[0].block)

    findings: dict[Hypothesis, tuple[Score, Finding]] = {}
    elements = sum(case.x.size for case in evidence)
    for rounds in range(_ROUNDS):
        samples = [Sample(*pair) for pair in zip(evidence, chosen, strict=True) if pair[1].size]
        entry = _BranchAndBound(evidence, samples, bases).winner()
        if entry.hypothesis in findings or (entry.wrong and rounds * elements >= _MAX_COMPARED):
            break
        finding = Finding(entry.hypothesis, [case.compare(entry.hypothesis) for case in evidence])
        wrong = 0
        for index, (found, votes) in enumerate(zip(finding.mismatches, voters, strict=True)):
            wrong += int(found.scales.ravel()[votes].sum() + (found.codes.ravel()[votes] > 0).sum())
            if (refuting := found.blocks.ravel() & votes).any():
                chosen[index] = np.union1d(chosen[index], spread(refuting, _COUNTEREXAMPLES))
        findings[entry.hypothesis] = (entry._replace(wrong=wrong).score(bases), finding)
        if not wrong:
            break
    return min(findings.values(), key=lambda item: item[0])[1]


def spread(mask: NDArray[np.bool_], count: int) -> NDArray[np.intp]:
    """Pick up to `count` true positions at random, since a stride could stay in one column."""
    positions = np.flatnonzero(mask)
    if len(positions) <= count:
        return positions
    return np.unique(positions[np.random.default_rng(0).integers(len(positions), size=count)])


class _Candidate(NamedTuple):
    hypothesis: Hypothesis
    departures: int
    wrong: int  # scales, plus blocks of codes

    def score(self, bases: Sequence[Recipe]) -> Score:
        """Lower is better. Any exact account beats any partial one."""
        is_other = self.hypothesis.base is not bases[0]
        if not self.wrong:
            # Where one scale rule is another plus a bias, the rule is the likelier cause.
            return False, 4 * self.departures + 2 * is_other + self.hypothesis.rescaled
        return True, (self.wrong + 2) * _EVIDENCE_PER_DEPARTURE**self.departures * (1 + is_other)


class _BranchAndBound:
    """Branch and bound on one sample. Scales come first, as they are cheap and prune the most."""

    def __init__(
        self, evidence: Sequence[Evidence], samples: list[Sample], bases: Sequence[Recipe]
    ) -> None:
        self._evidence, self._samples, self._bases = evidence, samples, bases
        self._observed = {
            layout: np.concatenate([sample.observed_scales(layout) for sample in samples])
            for layout in common_layouts(evidence)
        }
        self._layout_cost = {
            layout: (not is_accepted(layout, evidence[0]))
            + (layout != "padded" and any(case.scales.dirty_padding(layout) for case in evidence))
            for layout in self._observed
        }
        self._order_cost = {
            order: (order != "low_first")
            + any(case.codes.dirty_padding(order) for case in evidence)
            for order in evidence[0].codes.orders
            if all(order in case.codes.orders for case in evidence)
        }
        amaxes = [sample.evidence.amax[sample.where] for sample in samples]
        self._zero_blocks = np.concatenate(amaxes) == 0
        self._scales: dict[tuple[Any, ...], bytes] = {}
        self._readings: dict[bytes, list[tuple[dict[str, Any], int, int]]] = {}
        self._codes: dict[tuple[Any, ...], list[tuple[str, int]]] = {}
        self._factors: dict[tuple[Any, ...], list[Floats]] = {}

    def winner(self) -> _Candidate:
        best, best_score = None, (True, 1 << 62)
        # For each base, its scale steps by their number of changes, one for each distinct result.
        steps: dict[Recipe, list[list[_Candidate]]] = {base: [] for base in self._bases}
        seen: set[tuple[Any, ...]] = set()
        for count in range(MOST_CHANGES + 1):
            if best_score <= (False, 4 * count):
                break
            for base, known in steps.items():
                known.append(list(self._scale_steps(base, count, seen)))
                for used, entries in enumerate(known):
                    for partial in entries:
                        bound = partial._replace(departures=partial.departures + count - used)
                        if bound.score(self._bases) >= best_score:
                            continue
                        for entry in self._completions(bound, count - used):
                            if entry.score(self._bases) < best_score:
                                best, best_score = entry, entry.score(self._bases)
        assert best is not None
        return best

    def _scale_steps(
        self, base: Recipe, count: int, seen: set[tuple[Any, ...]]
    ) -> Iterator[_Candidate]:
        for changes in _combinations(self._scale_choices(base), count):
            try:
                hypothesis = _changed(Hypothesis(base, base), changes)
            except ValueError:  # These fields do not go together.
                continue
            recipe = hypothesis.recipe
            if recipe.candidates != "one" and count > MOST_CHANGES_TO_CHOSEN_SCALES:
                continue
            tensors = self._tensors(hypothesis)
            key = (_scaling(hypothesis), hypothesis.inverted, tensors)
            if key not in self._scales:
                bits = [sample.expected_scales(hypothesis)[0] for sample in self._samples]
                self._scales[key] = np.concatenate(bits).tobytes()
            # All changes to the tensor scale together count as one departure.
            moved = sum(field in ("tensor_rule", "tensor_source") for field, _ in changes)
            stored_differs = any(case.tensor_scale_differs(recipe) for case in self._evidence)
            departures = count - moved + (moved > 0 or stored_differs)
            rounding = (recipe.apply, recipe.work_dtype)
            result = (base.name, self._scales[key], tensors, rounding, hypothesis.inverted)
            if any((*result, fewer) in seen for fewer in range(departures + 1)):
                continue
            seen.add((*result, departures))
            for fields, cost, wrong in self._readings_of(self._scales[key]):
                yield _Candidate(hypothesis._replace(**fields), departures + cost, wrong)

    def _scale_choices(self, base: Recipe) -> dict[str, list[Any]]:
        is_asked = base is self._bases[0]
        if not is_asked and (base.candidates != "one" or base.per_line):
            return {}
        rules = [rule for rule, kind in SCALE_RULES.items() if kind == base.scale_format]
        choices: dict[str, Sequence[Any]] = {"scale_rule": rules}
        if base.scale_format != "float32":
            choices["square"] = CHOICES["square"]
        if base.scale_format == "e4m3":
            choices |= {field: CHOICES[field] for field in ("min_scale", "zero_scale")}
            if is_asked:  # These come before a tensor's source, to win a tie, since they say more.
                choices |= {field: CHOICES[field] for field in ("bound", "per_line")}
            choices["tensor_rule"] = [rule for rule in TENSOR_RULES if rule]
            has_stored = all(case.tensor_scale is not None for case in self._evidence)
            choices["tensor_source"] = ["one", "stored"] if has_stored else ["one"]
        else:
            choices["inverted"] = [True]
        choices["work_dtype"] = CHOICES["work_dtype"]
        if is_asked and base.candidates == "one" and not base.square:
            choices["signed_amax"] = [True]
        if base.candidates != "one":
            # The formula that is applied decides the errors, and through them the scales.
            choices |= {field: CHOICES[field] for field in ("candidates", "norm")}
            choices["apply"] = _apply_rules(base)
            if any(case.importance is not None for case in self._evidence):
                choices["weighted"] = [False]
        return _without_current(choices, base)

    def _tensors(self, hypothesis: Hypothesis) -> tuple[Any, ...]:
        recipe, source = hypothesis.recipe, hypothesis.tensor_source
        tensors = (sample.evidence.tensor(recipe, source) for sample in self._samples)
        return tuple(
            tensor and (tensor.encode.tobytes(), tensor.decode.tobytes()) for tensor in tensors
        )

    def _readings_of(self, scales: bytes) -> list[tuple[dict[str, Any], int, int]]:
        """The ways to find these scales among the observed: fields, departures and mismatches.

        A reading is left out if another has no more of either.
        """
        if scales not in self._readings:
            readings = sorted(self._all_readings(scales), key=lambda item: item[1:])
            kept = readings[:1]
            for reading in readings:
                if reading[2] < kept[-1][2]:
                    kept.append(reading)
            self._readings[scales] = kept
        return self._readings[scales]

    def _all_readings(self, scales: bytes) -> Iterator[tuple[dict[str, Any], int, int]]:
        zero = self._zero_blocks
        for layout, observed in self._observed.items():
            expected = np.frombuffer(scales, observed.dtype)
            for offset in dict.fromkeys([0, _usual_offset(expected[~zero], observed[~zero])]):
                wrong = with_offset(expected, offset) != observed
                fields = {"layout": layout, "offset": offset}
                cost = self._layout_cost[layout] + (offset != 0)
                yield fields, cost, int(np.count_nonzero(wrong))
                if wrong[zero].any():
                    bits = int(observed[zero][0])
                    wrong[zero] = observed[zero] != bits
                    # A kernel with a wrong bias may still store 0 for a zero block, at no cost.
                    cost += not (offset and bits == 0)
                    yield {**fields, "zero_block": bits}, cost, int(np.count_nonzero(wrong))

    def _completions(self, partial: _Candidate, count: int) -> Iterator[_Candidate]:
        base = partial.hypothesis.base
        choices = {field: CHOICES[field] for field in ("ties", "zero_sign")}
        choices["truncates"] = (True,)
        if base.candidates == "one":
            choices["apply"] = _apply_rules(base)
            if base.scale_format == "e4m3":
                choices["unrounded"] = (True,)
        may_rescale = partial.hypothesis.offset != 0 and base.scale_format != "e4m3"
        for changes in _combinations(_without_current(choices, base), count):
            for rescaled in (False, True) if may_rescale else (False,):
                hypothesis = _changed(partial.hypothesis, (*changes, ("rescaled", rescaled)))
                for order, wrong in self._wrong_codes(hypothesis):
                    cost = partial.departures + self._order_cost[order]
                    yield _Candidate(hypothesis._replace(order=order), cost, partial.wrong + wrong)

    def _wrong_codes(self, hypothesis: Hypothesis) -> list[tuple[str, int]]:
        """For each nibble order, the blocks whose codes differ."""
        recipe = hypothesis.recipe
        shift = hypothesis.rescaled * hypothesis.offset
        applied = recipe.apply, hypothesis.unrounded
        factor_key = (_scaling(hypothesis), applied, self._tensors(hypothesis), shift)
        if factor_key not in self._factors:
            factors = [sample.expected_scales(hypothesis)[1] for sample in self._samples]
            self._factors[factor_key] = factors
        factors = self._factors[factor_key]
        key = (
            *(factor.tobytes() for factor in factors),
            *rounding_fields(recipe),
            hypothesis.truncates,
        )
        if key not in self._codes:
            wrong = dict.fromkeys(self._order_cost, 0)
            for sample, factor in zip(self._samples, factors, strict=True):
                codes = sample.expected_codes(recipe, factor, hypothesis.truncates)
                for order in wrong:
                    wrong[order] += int((codes != sample.observed_codes(order)).any(axis=1).sum())
            self._codes[key] = list(wrong.items())
        return self._codes[key]


def _usual_offset(expected: NDArray[Any], observed: NDArray[Any]) -> int:
    """Return the commonest difference between the scales' bytes or exponents, from -128 to 127."""
    if expected.itemsize == 4:
        expected, observed = (expected >> 23).astype(np.uint8), (observed >> 23).astype(np.uint8)
    commonest = int(np.bincount(observed - expected, minlength=1).argmax())
    return (commonest + 128) % 256 - 128


def _apply_rules(base: Recipe) -> tuple[str, ...]:
    return tuple(rule for rule in CHOICES["apply"] if (rule == "x*m") == (base.apply == "x*m"))


def _scaling(hypothesis: Hypothesis) -> tuple[Any, ...]:
    """Return the fields that, with the tensor scale, decide the stored scales of finite blocks."""
    recipe = hypothesis.recipe
    rule = recipe.scale_rule, recipe.square, recipe.min_scale, recipe.zero_scale, recipe.work_dtype
    if recipe.candidates == "one":
        return *rule, hypothesis.signed_amax
    choice = recipe.candidates, recipe.norm, recipe.apply, hypothesis.weighted
    return *rule, *choice, recipe.tensor_rule, hypothesis.tensor_source


def _without_current(choices: dict[str, Any], base: Recipe) -> dict[str, list[Any]]:
    return {
        field: [value for value in values if value != getattr(base, field, None)]
        for field, values in choices.items()
    }


def _combinations(choices: dict[str, list[Any]], count: int) -> Iterator[Changes]:
    for fields in itertools.combinations(choices, count):
        for values in itertools.product(*(choices[field] for field in fields)):
            yield tuple(zip(fields, values, strict=True))


def _changed(hypothesis: Hypothesis, changes: Changes) -> Hypothesis:
    of_recipe = tuple(change for change in changes if change[0] in CHOICES)
    others = {field: value for field, value in changes if field not in CHOICES}
    return hypothesis._replace(recipe=_variant(hypothesis.recipe, of_recipe), **others)


@lru_cache(maxsize=1 << 14)
def _variant(recipe: Recipe, changes: Changes) -> Recipe:
    if ("candidates", "one") in changes:
        changes = (*changes, ("norm", "squared"))
    return recipe.replace(**dict(changes))
