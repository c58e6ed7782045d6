"""Chooses the layout of each layer of a checkpoint, or a reason to leave it dense."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from . import experts
from .choices import Choices, Rule
from .dialects import DENSE, Dialect, Layout, QuantizedLayer
from .experts import Form, Stacks
from .layers import DenseLayer, Layer
from .roles import Roles, fused_groups
from .sources import Checkpoint


@dataclass
class Choice:
    """What becomes of one layer."""

    layer: Layer
    layout: Layout | None = None  # None if it is written dense
    reason: str = ""  # why, in that case
    rule: Rule | None = None
    is_linear: bool = True
    is_kept: bool = False  # whether its codes stay as they are
    fused: Sequence["Choice"] = ()  # those that a server joins into one matrix, itself among them


class Selection:
    """A choice for every layer, where a stack of experts may count as one or as its matrices.

    Attributes:
        choices: By the name of each layer's dense tensor.
        skipped: Why each of the other tensors is copied as it is.
        split: The stacks that are written as one matrix for each expert.
        form: How those were stacked, if there are any.
        is_restacked: Whether the source's experts were one matrix each, and are now stacked.
        notes: What the user should know.
    """

    def __init__(
        self, source: Checkpoint, layers: Sequence[QuantizedLayer], roles: Roles, asked: Choices
    ) -> None:
        assert asked.dialect is not None
        self._source, self._roles, self._asked = source, roles, asked
        self._dialect: Dialect = asked.dialect
        self._is_source_quantized = bool(layers)
        self._names = set(source.tensors)
        self.choices: dict[str, Choice] = {}
        self.skipped: dict[str, str] = {}
        self.split: list[str] = []
        self.form: Form | None = None
        self.is_restacked = False
        self.notes: list[str] = []

        quantized: dict[str, Layer] = {layer.name: layer for layer in layers}
        done = set(self._choose_for_experts(quantized))
        for layer in layers:
            if layer.name not in done:
                if len(layer.shape) == 3:
                    raise layer.origin.error(
                        f"is a stack of {layer.dialect} {layer.format}, for which "
                        f"{self._dialect.name} has no layout, since it is alone or has its blocks "
                        f"along the outputs; decode it with --to {DENSE}"
                    )
                self._add(self._choose(layer))
            done.update(part.name for part in layer.parts)
        for name, tensor in source.tensors.items():
            if name not in done:
                choice = self._choose(DenseLayer.of(tensor))
                if choice.is_linear:
                    self._add(choice)
                else:
                    self.skipped[name] = choice.reason
        asked.check_each_matches(self._names)
        self._join_siblings()

    def _add(self, *choices: Choice) -> None:
        self.choices |= {choice.layer.name: choice for choice in choices}

    def _choose_for_experts(self, quantized: dict[str, Layer]) -> Iterator[str]:
        """Choose for the stacks, and yield the names of the layers that this has dealt with."""
        source, model_type = self._source, experts.model_type_of(self._source)
        outline = self._roles.outline
        for stacks in experts.find_stacks(source, quantized):
            yield from (stacks.gate_up.name, stacks.down.name)
            # Shapes do not show whether gate and up alternate, but transformers may know.
            if (is_interleaved := outline.is_interleaved(stacks.gate_up.name)) is not None:
                stacks = stacks._replace(form=stacks.form._replace(is_interleaved=is_interleaved))
            yield from self._choose_for_block(stacks, model_type)
        form = experts.dense_form(source)
        if form and self._held_as(form, model_type) == "stacks":
            for stack in experts.restacked(source, quantized, form):
                self.is_restacked = True
                is_bias = stack.name.endswith("bias")
                self._add(_bias(stack) if is_bias else self._choose(stack, is_expert=True))
                yield from (member.name for members in stack.members for member in members)

    def _held_as(self, form: Form, model_type: str) -> str:
        if self._dialect.can_stack and self._roles.outline.needs_stacks:
            return "stacks"
        return self._dialect.experts_as(form, model_type)

    def _choose_for_block(self, stacks: Stacks, model_type: str) -> Iterator[str]:
        pair, held_as = stacks[2:], self._held_as(stacks.form, model_type)
        if held_as == "stacks":
            self._add(*(self._choose(stack, is_expert=True) for stack in pair))
            return
        parts = [[self._choose(part, stack) for part in stacks.split(stack)] for stack in pair]
        if len({choice.is_kept for own in parts for choice in own if choice.layout}) > 1:
            # A tile lies across gate and up, and the block's matrices need one format.
            parts = [
                [self._choose(choice.layer, stack, may_keep=False) for choice in own]
                for stack, own in zip(pair, parts, strict=True)
            ]
        if held_as != "always" and not any(choice.layout for choice in parts[0] + parts[1]):
            self._add(
                *(replace(own[0], layer=stack) for stack, own in zip(pair, parts, strict=True))
            )
            return
        self.form = stacks.form
        for stack, own in zip(pair, parts, strict=True):
            self._add(*own)
            self.split.append(stack.name)
            if biases := experts.biases_of(self._source, stack):
                self._add(*map(_bias, stacks.split(biases, "bias")))
                yield biases.name

    def _choose(
        self,
        layer: Layer,
        stack: Layer | None = None,
        is_expert: bool = False,
        may_keep: bool = True,
    ) -> Choice:
        asked, names = self._asked, [layer.name, *([stack.name] if stack else [])]
        self._names.update(names)
        if reason := self._role_of(layer, is_expert=is_expert or stack is not None):
            return Choice(layer, reason=reason, is_linear=False)
        rule = asked.rule_for(names)
        if reason := asked.refusal(names) or self._reason_to_stay_dense(layer, names):
            return Choice(layer, reason=reason)
        if rule and rule.layout is None:
            return Choice(layer, reason=f"the rule {rule}", rule=rule)
        layout = rule.layout if rule else asked.layout
        if may_keep and isinstance(layer, QuantizedLayer) and not (layout and layout.is_strict):
            # A bare name such as "int4" is met by any variant that spares a second rounding.
            keeping = self._dialect.layout_keeping(layer)
            if keeping and (layout is None or layout.short_name == keeping.short_name):
                return Choice(layer, keeping, rule=rule, is_kept=True)
        layout = layout or self._dialect.layouts[0]
        if reason := layout.refusal(layer):
            return Choice(layer, reason=reason, rule=rule)
        is_kept = isinstance(layer, QuantizedLayer) and layout.can_keep(layer)
        return Choice(layer, layout, rule=rule, is_kept=is_kept)

    def _role_of(self, layer: Layer, is_expert: bool) -> str | None:
        """Say why a tensor is not a linear layer that may be quantized, or return None."""
        if layer.own_dtype is None:
            # The source's choice stands, but a config of ours describes only linear layers.
            dense = replace(layer.origin, name=layer.name, dtype="F32", shape=layer.shape)
            reason = self._roles.reason_to_skip(dense, quantize_head=True) or ""
            return reason if reason.startswith(("embedding", "Conv1D")) else None
        if is_expert:
            return self._roles.reason_to_spare(layer.origin.name)
        return self._roles.reason_to_skip(layer.origin, self._asked.quantize_head)

    def _reason_to_stay_dense(self, layer: Layer, names: Sequence[str]) -> str | None:
        if not (self._dialect.has_linear_layers or len(layer.shape) == 3):
            return f"{self._dialect.name} quantizes only experts"
        asked = self._asked
        is_asked_for = (
            asked.rule_for(names) or asked.includes(names) or self._roles.is_head(layer.module)
        )
        if self._is_source_quantized and layer.own_dtype and not is_asked_for:
            return "dense in the source (see --rule)"
        return None

    def _join_siblings(self) -> None:
        """Make the layers that a server joins agree, and refuse a rule that parts them."""
        linear = {
            choice.layer.module: choice for choice in self.choices.values() if choice.is_linear
        }
        for modules in fused_groups(linear):
            group = [linear[module] for module in modules]
            self._check_agree(group, "joins")
            chosen = [choice for choice in group if choice.layout]
            sources = {_kept_format(choice) for choice in chosen}
            for choice in chosen:
                choice.fused = chosen
                # Kept codes have a tensor scale of their own, which new ones would not share.
                if len(sources) > 1 and choice.layout and choice.layout.has_tensor_scale:
                    choice.is_kept = False
        blocks = defaultdict(list)
        for module, choice in linear.items():
            if block := experts.block_of(module):
                blocks[block].append(choice)
        for group in blocks.values():
            self._check_agree(group, "runs as one block of experts")

    def _check_agree(self, group: Sequence[Choice], verb: str) -> None:
        def kind(choice: Choice) -> object:
            return choice.layout and choice.layout.sharing

        first = next((choice for choice in group if choice.rule), None)
        others = [choice for choice in group if first and kind(choice) != kind(first)]
        if first and (other := next((c for c in others if c.rule is not first.rule), None)):
            raise ValueError(
                f"the rule {first.rule} takes {first.layer.module} but leaves "
                f"{other.layer.module} {other.layout.name if other.layout else DENSE}; a server "
                f"{verb} the two, so they need one format"
            )
        chosen = next((choice for choice in group if choice.layout), None)
        for choice in group if chosen else ():
            if chosen and kind(choice) != kind(chosen):
                state = "is not quantized but {} is"
                state = "and {} differ in format" if choice.layout else state
                pair = f"{choice.layer.module} {state.format(chosen.layer.module)}"
                self.notes.append(f"{pair}, so a server cannot fuse them")
                return


def _bias(layer: Layer) -> Choice:
    return Choice(layer, reason="bias", is_linear=False)


def _kept_format(choice: Choice) -> str | None:
    layer = choice.layer
    return layer.format if choice.is_kept and isinstance(layer, QuantizedLayer) else None
