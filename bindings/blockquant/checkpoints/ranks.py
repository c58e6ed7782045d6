"""The processes that share one conversion. They exchange only outcomes, never tensors."""

import importlib
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, TypeVar

T = TypeVar("T")

# A rank with no shard waits for as long as the others work.
_TIMEOUT = timedelta(days=1)


class Ranks:
    """One process, or those of torch.distributed's default group."""

    def __init__(self, distributed: bool = False) -> None:
        self._group: Any = None
        self.rank, self.count = 0, 1
        if distributed:
            self._group = importlib.import_module("torch.distributed")
            self.rank, self.count = self._group.get_rank(), self._group.get_world_size()

    def on_all(self, work: Callable[[], T]) -> T:
        """Do some work on every rank, and wait for all. If it fails on one, it fails on all."""
        if self._group is None:
            return work()
        failures: list[Exception | None] = [None] * self.count
        try:
            result = work()
        except Exception as error:
            self._group.all_gather_object(failures, error)
            raise
        self._group.all_gather_object(failures, None)
        for failure in filter(None, failures):
            raise failure
        return result

    def gathered(self, value: T) -> list[T]:
        """Return every rank's value, in their order."""
        values = [value] * self.count
        if self._group is not None:
            self._group.all_gather_object(values, value)
        return values

    def on_first(self, work: Callable[[], object]) -> None:
        """Do some work on rank 0, while the others wait. If it fails, it fails on all."""
        self.on_all(work if self.rank == 0 else lambda: None)


def launched_rank() -> int | None:
    """Return this process's rank, if torchrun or the like started several."""
    if "MASTER_ADDR" not in os.environ or int(os.environ.get("WORLD_SIZE", 1)) < 2:
        return None
    return int(os.environ["RANK"]) if "RANK" in os.environ else None


@contextmanager
def process_group() -> Iterator[None]:
    """Join the launched ranks in a gloo process group, for the length of a block."""
    group = importlib.import_module("torch.distributed")
    # Calibration imports this module, whose default arguments keep any group that exists by then.
    # That group's threads would outlive it, and can abort the process as it exits.
    importlib.import_module("torch.distributed.nn")
    group.init_process_group("gloo", timeout=_TIMEOUT)
    try:
        yield
    except Exception:
        # torchrun ends every rank when one exits, so the first must have tidied up by then.
        with suppress(RuntimeError):
            group.barrier()
        raise
    finally:
        group.destroy_process_group()
