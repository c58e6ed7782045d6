"""What every record of arrays has in common."""

from typing import Any, ClassVar, SupportsIndex

from .._support.arrays import Array
from .devices import device_of

_TORCH_PROTOCOL = 2
_OTHER_FIELDS = ("geometry", "shape", "partition", "group_size")


class HasArrays:
    """A record whose arrays may be of any kind and on any device."""

    data: Array
    _ARRAYS: ClassVar[tuple[str, ...]]

    @property
    def device(self) -> str:
        """Where the codes are: "cpu", or a GPU such as "cuda:0"."""
        return device_of(self.data)

    def __reduce_ex__(self: Any, protocol: SupportsIndex) -> Any:
        # A plain pickle would lose a program's own subclass or attributes.
        is_ours = type(self).__module__.startswith(f"{__package__}.")
        is_plain = is_ours and vars(self).keys() <= {*self._ARRAYS, *_OTHER_FIELDS}
        if int(protocol) > _TORCH_PROTOCOL or not is_plain:
            return object.__reduce_ex__(self, protocol)
        from .plain_pickles import reduced

        return reduced(self)
