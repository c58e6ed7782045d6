"""The config.json of a converted checkpoint, and any file that its dialect keeps beside it."""

from typing import Any

from .dialects import DIALECTS, SECTION, Scheme
from .file_names import CONFIG_FILE
from .sources import Checkpoint

# These describe the source's quantization, so they are never copied.
CONFIG_FILES = (CONFIG_FILE, *filter(None, (dialect.side_file for dialect in DIALECTS.values())))


def config_files(
    source: Checkpoint, scheme: Scheme | None, dtype: str | None = None
) -> dict[str, dict[str, Any]]:
    """Return a converted checkpoint's JSON files. Without a scheme it is dense, in `dtype`."""
    config = _dense(source.config, dtype)
    if isinstance(text := config.get("text_config"), dict):
        config["text_config"] = _dense(text, dtype)
    if scheme is None:
        return {CONFIG_FILE: config} if config else {}
    section, side_file = scheme.dialect.config_files(scheme)
    files = {str(scheme.dialect.side_file): side_file} if side_file else {}
    return files | {CONFIG_FILE: {**config, SECTION: section}}


def _dense(config: dict[str, Any], dtype: str | None) -> dict[str, Any]:
    """Return a config without its quantization, and with `dtype`, to which loaders cast weights."""
    left_out = (SECTION, "compression_config", "expert_dtype")
    dense = {key: value for key, value in config.items() if key not in left_out}
    if dense and dtype:
        keys = [key for key in ("dtype", "torch_dtype") if key in dense] or ["dtype"]
        dense |= dict.fromkeys(keys, dtype)
    return dense
