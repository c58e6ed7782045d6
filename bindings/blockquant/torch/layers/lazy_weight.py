"""The `weight` of a packed layer: a read-only tensor that is decoded when its values are used.

Models and adapters read a weight's dtype or shape on every call, which must cost nothing. A write
would only reach a decoded copy, so it is refused, through any view too.
"""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

_SAME_VALUES = (torch.ops.aten.detach.default, torch.ops.aten.alias.default)


def _refuse_write(*_: Any) -> NoReturn:
    raise RuntimeError("this would write to quantized weights, which are frozen")


class LazyWeight(Tensor):  # type: ignore[misc]
    """A tensor of this shape, of `like`'s dtype and device, whose values `decode` gives."""

    _is_hf_initialized = True  # transformers then does not try to fill it
    decode: Callable[[], Tensor]

    def __new__(cls, decode: Callable[[], Tensor], shape: Sequence[int], like: Tensor) -> Any:
        strides = like.stride() if like.shape == tuple(shape) else None
        weight = Tensor._make_wrapper_subclass(
            cls, shape, strides, dtype=like.dtype, device=like.device
        )
        weight.decode = decode
        return weight

    data = property(Tensor.detach, _refuse_write)

    def __repr__(self) -> str:
        return repr(self.decode())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.decode().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.decode().clone()

    def numpy(self, *, force: bool = False) -> Any:
        return self.decode().numpy(force=force)

    def tolist(self) -> Any:
        return self.decode().tolist()

    @classmethod
    def __torch_dispatch__(cls, operator: Any, _: Any, args: Any, kwargs: Any = None) -> Any:
        if operator in _SAME_VALUES:
            return cls(args[0].decode, args[0].shape, args[0])
        kwargs, parameters, is_view = kwargs or {}, operator._schema.arguments, False
        given = dict(zip([parameter.name for parameter in parameters], args, strict=False)) | kwargs
        for parameter in parameters:
            if parameter.alias_info is not None and isinstance(given.get(parameter.name), cls):
                if parameter.alias_info.is_write:
                    _refuse_write()
                is_view = True
        args, kwargs = tree_map_only(cls, lambda weight: weight.decode(), (args, kwargs))
        result = operator(*args, **kwargs)
        if not is_view:
            return result
        return tree_map_only(Tensor, lambda view: cls(lambda: view, view.shape, view), result)
