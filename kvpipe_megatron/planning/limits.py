"""The planner's size limits, and the validation of numeric inputs."""

from kvpipe_megatron.errors import KVPipeError

MAX_LAYERS = 4096
MAX_STAGES = 512  # pp x virtual stages
MAX_MICROBATCHES = 16384
MAX_STAGE_MICROBATCHES = 2**19  # stages x micro-batches, which the simulator's time is linear in
MAX_SIZE = 2**31  # any other size: hidden, vocabulary, sequence length and so on


def validate_int(name: str, value: object, *, minimum: int = 1, maximum: int = MAX_SIZE) -> None:
    """Raise KVPipeError about `name` unless `value` is an int from `minimum` to `maximum`."""
    if isinstance(value, bool) or not isinstance(value, int) or not minimum <= value <= maximum:
        raise KVPipeError(
            f"{name} is {value!r}, but it must be an integer from {minimum} to {maximum}. "
            "Give a value in that range."
        )


def validate_number(name: str, value: object, *, minimum: float, maximum: float) -> None:
    """Raise KVPipeError about `name` unless `value` is a number from `minimum` to `maximum`."""
    if (
        isinstance(value, bool)
        or not isinstance(value, int | float)
        or not minimum <= value <= maximum
    ):
        raise KVPipeError(
            f"{name} is {value!r}, but it must be a number from {minimum:g} to {maximum:g}. "
            "Give a value in that range."
        )
