"""Write every file of a model directory but the weights, with token ids from the tokenizer."""

import copy
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from kvpipe_megatron.formats.documents import read_json
from kvpipe_megatron.model_io import tokenizer_files
from kvpipe_megatron.model_io.model_directory import write_config, write_json

TOKEN_ID_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id")


def write_model_metadata(
    directory: Path, config: PreTrainedConfig, source: Path | None, tokenizer: Any
) -> None:
    """Write `config` to `directory`, with the `tokenizer` and generation config of `source`."""
    if source is not None:
        tokenizer_files.copy_tokenizer_files(source, directory)
    if tokenizer is None:
        write_config(directory, config)
        return
    config = copy.deepcopy(config)
    declared_ids = {key: getattr(config, key) for key in TOKEN_ID_KEYS}
    token_ids = _resolve_token_ids(declared_ids, tokenizer, config.vocab_size)
    config.update(token_ids)
    write_config(directory, config)
    tokenizer_files.make_tokenizer_portable(directory, tokenizer)

    path = directory / tokenizer_files.GENERATION_CONFIG_FILE
    document = read_json(path) if path.exists() else {}
    # generate() reads only this file if it exists, so it inherits the ids that it lacks.
    declared_ids = {
        key: token_ids[key] if document.get(key) is None else document[key] for key in TOKEN_ID_KEYS
    }
    token_ids = _resolve_token_ids(declared_ids, tokenizer, config.vocab_size)
    if any(document.get(key) != token_id for key, token_id in token_ids.items()):
        write_json(path, document | token_ids)


def _resolve_token_ids(
    declared_ids: dict[str, Any], tokenizer: Any, vocab_size: int
) -> dict[str, Any]:
    """Prefer the tokenizer's ids. A chat model declares more stop tokens, which are kept."""

    def get_valid_id(*candidates: int | None) -> int | None:
        return next((i for i in candidates if i is not None and 0 <= i < vocab_size), None)

    declared_eos = declared_ids["eos_token_id"]
    stop_ids = [declared_eos] if isinstance(declared_eos, int) else list(declared_eos or ())
    if (eos_id := get_valid_id(tokenizer.eos_token_id)) is not None and eos_id not in stop_ids:
        # The declared ids may be another tokenizer's, and ordinary text must not stop generation.
        added_tokens = tokenizer.added_tokens_decoder
        other_ids = {tokenizer.bos_token_id, tokenizer.unk_token_id}
        stop_ids = [eos_id, *(i for i in stop_ids if i in added_tokens and i not in other_ids)]
    bos_id, pad_id = (
        get_valid_id(getattr(tokenizer, key), declared_ids[key])
        for key in ("bos_token_id", "pad_token_id")
    )
    # A config with stop tokens but no pad token keeps none: `padding_idx` freezes an embedding row.
    omits_pad = declared_ids["pad_token_id"] is None and declared_eos is not None
    return {
        "bos_token_id": bos_id,
        "eos_token_id": stop_ids[0] if len(stop_ids) == 1 else stop_ids or None,
        "pad_token_id": None if omits_pad else pad_id,
    }
