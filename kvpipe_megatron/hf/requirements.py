"""Report a missing or outdated dependency before its import fails with a less specific error."""

import re
from importlib import metadata

from kvpipe_megatron.errors import KVPipeError

MIN_TRANSFORMERS_VERSION = (5, 27)
_INSTALL_HINT = "Run: pip install 'kvpipe-megatron[hf]'"


class MissingExtraError(KVPipeError, ImportError):
    """An ImportError for programs, and a message without a traceback on the command line."""


def validate_dependencies(package: str) -> None:
    """Raise MissingExtraError unless `package` and a supported transformers are installed."""
    try:
        version, _ = map(metadata.version, ("transformers", package))
    except metadata.PackageNotFoundError as error:
        raise MissingExtraError(
            f"Hugging Face models need {error.name}, which is not installed. {_INSTALL_HINT}"
        ) from None
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < MIN_TRANSFORMERS_VERSION:
        minimum = ".".join(map(str, MIN_TRANSFORMERS_VERSION))
        raise MissingExtraError(
            f"transformers {version} is installed, but {minimum} or later is required. "
            f"{_INSTALL_HINT}"
        )
