"""Identify the files that KV-Pipe writes by their content."""

import json
import re
import zlib

IDENTIFYING_BYTES = 2**20  # covers any JSON document that `read_json` accepts

_FORMAT_TAG = re.compile(r"kvpipe-([a-z-]+)")
_TRACE_HEADER = re.compile(rb'\{"otherData": \{"job": ".*", "simulated": true\}, "traceEvents": ')
_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PNG_HEADER_BYTES = 33  # the signature and the IHDR chunk
_PNG_TEXT = b"tEXtSource\0kvpipe-plot"
_PNG_MARKER = b"".join(
    ((len(_PNG_TEXT) - 4).to_bytes(4, "big"), _PNG_TEXT, zlib.crc32(_PNG_TEXT).to_bytes(4, "big"))
)
_SVG_MARKER = b"<!-- kvpipe-plot -->\n"


def add_plot_marker(image: bytes) -> bytes:
    """Return a PNG or SVG image with the metadata that `identify_output_kind` recognises."""
    offset = _get_marker_offset(image)
    marker = _PNG_MARKER if image.startswith(_PNG_SIGNATURE) else _SVG_MARKER
    return image[:offset] + marker + image[offset:]


def identify_output_kind(content: bytes) -> str | None:
    """Return "plot", "trace", or X for JSON with `"format": "kvpipe-X"`; otherwise None.

    The first `IDENTIFYING_BYTES` of a file are sufficient.
    """
    if content.startswith((_PNG_MARKER, _SVG_MARKER), _get_marker_offset(content)):
        return "plot"
    if _TRACE_HEADER.match(content):
        return "trace"
    try:
        document = json.loads(content)
    except (ValueError, RecursionError):
        return None
    match = isinstance(document, dict) and _FORMAT_TAG.fullmatch(str(document.get("format")))
    return match[1] if match else None


def _get_marker_offset(image: bytes) -> int:
    """The marker follows the PNG header, or the line of the XML declaration."""
    return _PNG_HEADER_BYTES if image.startswith(_PNG_SIGNATURE) else image.find(b"\n") + 1
