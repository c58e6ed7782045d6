"""The exceptions of this package. A bad argument raises a plain ValueError or TypeError."""

import sys


class UnsupportedError(RuntimeError):
    """A valid call that this build, this machine or the forced kernel cannot run."""


class DeviceError(RuntimeError):
    """CUDA reported a failure."""


class CheckpointError(ValueError):
    """A checkpoint cannot be read or written. The message names the file and the cause."""


# A pickle names its class's module, and older ones know these classes under these names.
for _old_name in ("blockquant.library", "blockquant.checkpoints.tensor_files"):
    sys.modules[_old_name] = sys.modules[__name__]
