"""Megatron's per-layer boolean arguments: a period such as 4, or a list such as ([0]*3+[1]*58)."""

import ast
from collections.abc import Callable

from kvpipe_megatron.formats.argument_reader import ArgumentReader, parse_int
from kvpipe_megatron.planning.limits import MAX_LAYERS

_MAX_EXPRESSION_LENGTH = 4 * MAX_LAYERS


def read_layer_pattern(
    reader: ArgumentReader, name: str, layer_count: int, is_selected: Callable[[int, int], bool]
) -> list[bool] | None:
    """Return the argument `name` as `layer_count` booleans, or None if it is unset.

    A period is expanded by `is_selected(layer_number, period)`, where layers count from 1.
    """
    value = reader.get_value(name)
    if value is None:
        return None
    if (period := parse_int(value)) is not None and period > 0:
        return [is_selected(number, period) for number in range(1, layer_count + 1)]
    mask = _evaluate_expression(value) if isinstance(value, str) else value
    if not isinstance(mask, list | tuple) or any(parse_int(bit) not in (0, 1) for bit in mask):
        reader.raise_error(name, "must be a period such as 2, or 0s and 1s such as ([0]*3+[1]*29)")
    if len(mask) != layer_count:
        reader.raise_error(name, f"it covers {len(mask)} layers and the model has {layer_count}")
    return [parse_int(bit) == 1 for bit in mask]


def _evaluate_expression(text: str) -> object:
    """Unlike `eval`, this executes no code and builds no list longer than `MAX_LAYERS`."""
    try:
        return _evaluate_node(ast.parse(text[:_MAX_EXPRESSION_LENGTH].strip(), mode="eval").body)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def _evaluate_node(node: ast.expr) -> int | list[int]:
    match node:
        case ast.Constant(value=int(number)) if number <= MAX_LAYERS:
            return number
        case ast.List(elts=items):
            numbers = [value for value in map(_evaluate_node, items) if isinstance(value, int)]
            if len(numbers) == len(items):
                return numbers
        case ast.BinOp(left=left, op=operator, right=right):
            match _evaluate_node(left), operator, _evaluate_node(right):
                case list(first), ast.Add(), list(second) if len(first + second) <= MAX_LAYERS:
                    return first + second
                case (list(bits), ast.Mult(), int(count)) | (int(count), ast.Mult(), list(bits)):
                    if len(bits) * count <= MAX_LAYERS:
                        return bits * count
                case int(a), ast.Add() | ast.Mult(), int(b) if a * b <= MAX_LAYERS**2:
                    return a + b if isinstance(operator, ast.Add) else a * b
    raise ValueError("not a layer pattern")
