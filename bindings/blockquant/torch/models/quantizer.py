"""The quantizer through which transformers builds, and then knows, a model with our layers."""

from collections.abc import Callable
from typing import Any

from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

METHOD = "blockquant"


@register_quantization_config(METHOD)
class Config(QuantizationConfigMixin):  # type: ignore[misc]
    """Carries a function that sees the model on the meta device, before any weight is loaded."""

    def __init__(self, prepare: Callable[[Any], None] | None = None, **_: Any) -> None:
        self.quant_method, self.prepare = METHOD, prepare

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": METHOD}


@register_quantizer(METHOD)
class Quantizer(HfQuantizer):  # type: ignore[misc]
    """Lets a model be compiled and carry adapters, and keeps `save_pretrained` from it."""

    is_trainable = is_compileable = True

    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        self.quantization_config.prepare(model)

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        # The function holds the checkpoint's tensors, and every part of a model has the config.
        for module in model.modules():
            settings = getattr(getattr(module, "config", None), "quantization_config", None)
            if isinstance(settings, Config):
                settings.prepare = None
        self.quantization_config.prepare = None

    def is_serializable(self) -> bool:
        raise ValueError(
            "from_pretrained could not read a model with packed layers; save its state_dict() "
            "instead, or make a checkpoint with `blockquant convert`"
        )


def mark_quantized(model: Any) -> None:
    """Tell transformers that a model which it loaded dense now has packed layers."""
    model.is_quantized, model.quantization_method = True, METHOD
    model.hf_quantizer = Quantizer(Config())
