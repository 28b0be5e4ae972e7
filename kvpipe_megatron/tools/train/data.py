"""The datasets of `kvpipe train`. Text becomes an indexed dataset, and Megatron does the rest."""

import copy
import dataclasses
import os
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig, MockGPTDataset
from megatron.core.datasets.utils import get_blend_from_list
from megatron.training import get_args, get_tokenizer
from megatron.training.utils import get_blend_and_blend_per_split, is_first_or_last_pipeline_stage

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.tools.train import text_data
from kvpipe_megatron.tools.train.text_index import index_text, uses_byte_tokens

_PATH_ARGUMENTS = ("data_path", "train_data_path", "valid_data_path", "test_data_path")
_OTHER_SOURCES = ("mock_data", "data_args_path", "per_split_data_args_path")
# Every other field of GPTDatasetConfig is set by the argument of its own name, if there is one.
_ARGUMENT_OF_FIELD = {
    "random_seed": "seed",
    "sequence_length": "seq_length",
    "path_to_cache": "data_cache_path",
    "create_attention_mask": "create_attention_mask_in_dataloader",
    "fast_cache_load": "dataloader_fast_cache_load",
    "defer_npy_index_mmap": "dataloader_defer_npy_index_mmap",
}


def index_data_paths(args: Namespace) -> Namespace:
    """Return a copy of `args` with each text file replaced by an indexed dataset."""
    indexed = copy.copy(args)
    if not any(getattr(args, name) for name in _PATH_ARGUMENTS + _OTHER_SOURCES):
        if not uses_byte_tokens(args):
            raise KVPipeError("No training data is given. Add --data-path PATH or --mock-data.")
        name = "the sample text (Python's language reference)"
        indexed.data_path = [index_text(text_data.load_sample_text, name, "sample", args, True)]
    for argument in _PATH_ARGUMENTS:
        if entries := getattr(args, argument):
            paths, _ = get_blend_from_list(entries)
            is_split = argument == "data_path"
            prefixes = {
                path: _get_dataset_prefix(path, f"{argument}{number}", args, is_split)
                for number, path in enumerate(paths)
            }
            setattr(indexed, argument, [prefixes.get(entry.strip(), entry) for entry in entries])
    return indexed


def is_data_rank(vp_stage: int | None) -> bool:
    """Return whether `vp_stage` reads data. All TP ranks do, which saves a broadcast."""
    args = get_args()
    all_stages_read_data = args.reset_attention_mask or args.mtp_num_layers
    return bool(all_stages_read_data or is_first_or_last_pipeline_stage(vp_stage))


def build_datasets(args: Namespace, sizes: Sequence[int], vp_stage: int | None = None) -> Any:
    """Build the training, validation and test sets of `sizes`, from `index_data_paths(args)`."""
    blend, blend_per_split = get_blend_and_blend_per_split(args)
    arguments = {
        field.name: _ARGUMENT_OF_FIELD.get(field.name, field.name)
        for field in dataclasses.fields(GPTDatasetConfig)
        if field.init
    }
    settings = {field: getattr(args, name) for field, name in arguments.items() if name in args}
    settings.update(blend=blend, blend_per_split=blend_per_split, tokenizer=get_tokenizer())
    return BlendedMegatronDatasetBuilder(
        MockGPTDataset if args.mock_data else GPTDataset,
        sizes,
        lambda: is_data_rank(vp_stage),
        GPTDatasetConfig(**settings),
    ).build()


def _get_dataset_prefix(path: str, label: str, args: Namespace, is_split: bool) -> str:
    if "://" in path or _is_indexed_dataset(path):
        return path
    stem, suffix = os.path.splitext(path)  # noqa: PTH122 - a prefix is no file name
    if suffix in (".bin", ".idx") and _is_indexed_dataset(stem):
        return stem
    if not Path(path).is_file():
        raise KVPipeError(
            f"The data path {path} is neither a text file nor the prefix of a .bin and an .idx "
            "file. Check the path."
        )
    return index_text(lambda: text_data.read_text(Path(path)), path, label, args, is_split)


def _is_indexed_dataset(prefix: str) -> bool:
    return all(Path(prefix + suffix).is_file() for suffix in (".bin", ".idx"))
