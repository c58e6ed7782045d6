"""OpenAI's gpt-oss: stacked experts in MXFP4, and everything else dense."""

from dataclasses import replace
from typing import Any, Literal

from blockquant_spec import RECIPES

from ..._io.tensor_files import StoredTensor
from ...errors import CheckpointError
from ..experts import GPT_OSS_FORM, Form, block_of
from ..sources import Checkpoint
from ._base import Dialect, QuantizedLayer, Scheme, as_regex
from ._blocks import BlockLayout

# transformers rounds these experts with the reference of triton_kernels.
_MXFP4 = BlockLayout(RECIPES["mxfp4:triton-ref"], "_blocks", scales="_scales", has_block_axis=True)


class GptOss(Dialect):
    name = "gpt-oss"
    methods = ("mxfp4",)
    marks = ("proj_blocks", "proj_scales")
    layouts = (_MXFP4,)
    has_linear_layers = False

    def layer_at(
        self, scales: StoredTensor, checkpoint: Checkpoint, section: dict[str, Any]
    ) -> QuantizedLayer | None:
        if len(scales.shape) != 3 or not (layer := _MXFP4.layer_at(self.name, scales, checkpoint)):
            return None
        return replace(layer, name=layer.module, outputs_last=True)

    def experts_as(self, form: Form, model_type: str) -> Literal["stacks"]:
        if form != GPT_OSS_FORM:
            raise CheckpointError(
                f"the {self.name} dialect holds only gpt-oss's experts, and this is {model_type}"
            )
        return "stacks"

    def config_files(self, scheme: Scheme) -> tuple[dict[str, Any], None]:
        if scheme.dynamic_inputs:
            raise ValueError(f"{self.name} has no way to declare quantized activations")
        for block in sorted(set(scheme.ignore).intersection(map(block_of, scheme.layouts))):
            raise ValueError(f"{self.name} cannot say that only one stack of {block} is quantized")
        # These patterns are the published models', which servers look for.
        dense = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens"]
        experts = [as_regex(name) for name in scheme.ignore if name.endswith(".experts")]
        return {
            "quant_method": "mxfp4",
            "modules_to_not_convert": [*dense, "lm_head", *experts],
        }, None


DIALECT = GptOss()
