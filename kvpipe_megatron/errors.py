"""The exception that is reported to users without a traceback."""


class KVPipeError(ValueError):
    """Bad or unsupported input. The message gives the value, the rule and the fix."""
