"""Copy a tokenizer so that transformers 4.57 and 5 both load it as the source's."""

import json
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.model_io.model_directory import format_error_summary, write_json

GENERATION_CONFIG_FILE = "generation_config.json"
_TOKENIZER_CONFIG_FILE = "tokenizer_config.json"
_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json")
_AUTO_MAP_MODULE = "tokenization_kvpipe"
_AUTO_MAP_SOURCE = """\
from transformers import PreTrainedTokenizerFast


class Tokenizer(PreTrainedTokenizerFast):
    pass
"""
TOKENIZER_FILES = (
    *_VOCABULARY_FILES,
    *(_TOKENIZER_CONFIG_FILE, "special_tokens_map.json", "added_tokens.json", "merges.txt"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
    *(f"{_AUTO_MAP_MODULE}.py", GENERATION_CONFIG_FILE),
)


def has_tokenizer(directory: Path) -> bool:
    return any((directory / name).is_file() for name in _VOCABULARY_FILES)


def read_tokenizer(directory: Path) -> Any:
    try:
        return AutoTokenizer.from_pretrained(directory, trust_remote_code=False)
    except Exception as error:  # the tokenizers library raises bare Exception
        raise KVPipeError(
            f"The tokenizer in {directory} does not load ({format_error_summary(error)}). "
            "Repair its files."
        ) from error


def copy_tokenizer_files(source: Path, target: Path) -> None:
    for pattern in TOKENIZER_FILES:
        for path in source.glob(pattern):
            target_path = target / path.relative_to(source)
            target_path.parent.mkdir(exist_ok=True)
            try:
                content = path.read_bytes()
            except OSError as error:
                raise KVPipeError(f"cannot read {path}: {error.strerror}. Restore it.") from error
            target_path.write_bytes(content)


def make_tokenizer_portable(directory: Path, tokenizer: Any) -> None:
    """Edit the copy of `tokenizer`'s files in `directory`, which has its own config.json.

    transformers 5 chooses the class by `model_type` too, and each class builds its own pipeline.
    """

    def is_same_class_loaded() -> bool:
        return type(read_tokenizer(directory)) is type(tokenizer)

    path, additions = directory / _TOKENIZER_CONFIG_FILE, {}
    if not _is_class_declared(path, type(tokenizer)) or not is_same_class_loaded():
        tokenizer.save_pretrained(directory)
        if not is_same_class_loaded():
            # For model_type qwen2, only an auto_map stops it from substituting Qwen2Tokenizer.
            # The module is imported only under trust_remote_code=True.
            (directory / f"{_AUTO_MAP_MODULE}.py").write_text(_AUTO_MAP_SOURCE)
            additions["auto_map"] = {"AutoTokenizer": [None, f"{_AUTO_MAP_MODULE}.Tokenizer"]}
    document = _read_tokenizer_config(path)
    if (portable := _build_portable_config(document) | additions) != document:
        write_json(path, portable)


def _read_tokenizer_config(path: Path) -> dict[str, Any]:
    # Not read_json: with its added tokens, this file can exceed that function's size limit.
    return json.loads(path.read_bytes()) if path.exists() else {}


def _is_class_declared(path: Path, tokenizer_class: type) -> bool:
    """transformers 5 overrides some declared classes, but transformers 4 never does."""
    name = _read_tokenizer_config(path).get("tokenizer_class") or ""
    if name == "PreTrainedTokenizerFast":
        name = "TokenizersBackend"
    return name.removesuffix("Fast") == tokenizer_class.__name__


def _build_portable_config(document: dict[str, Any]) -> dict[str, Any]:
    """Replace the forms that only transformers 5 reads with forms that both versions read."""
    portable = dict(document)
    if portable.get("tokenizer_class") == "TokenizersBackend":
        portable["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(portable.get("extra_special_tokens"), list):
        portable["additional_special_tokens"] = portable.pop("extra_special_tokens")
    return portable
