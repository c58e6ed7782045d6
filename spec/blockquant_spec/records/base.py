"""What every record of arrays has in common."""

from typing import Any, ClassVar, SupportsIndex

from .._support.arrays import Array
from .devices import device_of

_TORCH_PROTOCOL = 2


class HasArrays:
    """A record whose arrays may be of any kind and on any device."""

    data: Array
    _ARRAYS: ClassVar[tuple[str, ...]]

    @property
    def device(self) -> str:
        """Where the codes are: "cpu", or a GPU such as "cuda:0"."""
        return device_of(self.data)

    def __reduce_ex__(self: Any, protocol: SupportsIndex) -> Any:
        if int(protocol) > _TORCH_PROTOCOL:
            return object.__reduce_ex__(self, protocol)
        from .plain_pickles import reduced

        return reduced(self)
