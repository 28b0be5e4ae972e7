"""The entry script of `kvpipe train`. It calls Megatron's `pretrain`, as no wheel has a script."""

import functools
import importlib.util
import traceback
from argparse import ArgumentParser, Namespace
from typing import Any

import torch
from megatron.core.enums import ModelType
from megatron.core.transformer.multi_token_prediction import get_mtp_ranks
from megatron.training import argument_utils, global_vars, pretrain
from megatron.training.arguments import parse_and_validate_args

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.hosts.mcore import compat
from kvpipe_megatron.hosts.workarounds import dataset_helpers, torch_fallbacks
from kvpipe_megatron.tools.train.data import build_datasets, index_data_paths
from kvpipe_megatron.tools.train.launch import APEX_KERNEL
from kvpipe_megatron.tools.train.step import forward_step

# Megatron's parser takes these, but its own scripts act on them, so here they would do nothing.
_CHECKOUT_ONLY_ARGUMENTS = (
    *("sft", "fim_data", "use_varlen_dataset", "sequence_packing_scheduler"),
    *("dataloader_inter_document_masking", "hybrid_context_parallel", "dynamic_context_parallel"),
    *("per_dataset_sequences_path", "logits_load_dir", "check_for_spiky_loss", "inprocess_restart"),
    *("hybrid_layer_pattern", "hybrid_override_pattern", "overlap_moe_expert_parallel_comm"),
)


def main() -> None:
    dataset_helpers.patch_dataset_helpers()
    torch_fallbacks.patch_torch_fallbacks()
    try:
        args = parse_and_validate_args(extra_args_provider=_adapt_parser)
        _validate_arguments(args)
        data_args = index_data_paths(args)
        config = _build_run_config(args, data_args)
    except KVPipeError:
        raise
    except (AssertionError, ValueError) as error:
        # Many of Megatron's assertions have no message, so fall back to their source line.
        reason = str(error) or traceback.extract_tb(error.__traceback__)[-1].line or repr(error)
        raise KVPipeError(f"Megatron rejects these arguments: {reason}") from error

    dataset_provider: Any = functools.partial(build_datasets, data_args)
    dataset_provider.is_distributed = True
    get_ranks = functools.partial(_get_embedding_ranks, args, config.model.transformer)
    model_type = ModelType.encoder_or_decoder
    pretrain(config, dataset_provider, model_type, forward_step, get_embedding_ranks=get_ranks)
    torch.distributed.destroy_process_group()


def _adapt_parser(parser: ArgumentParser) -> ArgumentParser:
    # Megatron's own usage runs to hundreds of lines, and would bury the error below it.
    parser.prog = "kvpipe train"
    parser.usage = "%(prog)s CONFIG [MEGATRON OR --kv-pipe-* FLAGS]"
    if importlib.util.find_spec("transformer_engine") is None:
        parser.set_defaults(**torch_fallbacks.WITHOUT_TRANSFORMER_ENGINE)
    if importlib.util.find_spec(APEX_KERNEL) is None:
        parser.set_defaults(**torch_fallbacks.WITHOUT_APEX)
    return parser


def _validate_arguments(args: Namespace) -> None:
    if args.context_parallel_size > 1 and args.transformer_impl == "local":
        raise KVPipeError(
            f"--context-parallel-size {args.context_parallel_size} needs Transformer Engine's "
            "attention on a GPU, and this run has Megatron's local one. Remove it."
        )
    for name in _CHECKOUT_ONLY_ARGUMENTS:
        if getattr(args, name, None):
            raise KVPipeError(
                f"--{name.replace('_', '-')} needs a script from a Megatron-LM checkout, and "
                "`kvpipe train` does plain GPT pretraining only. Remove it, or start that "
                "script with `torchrun -m kvpipe_megatron`."
            )


def _build_run_config(args: Namespace, data_args: Namespace) -> Any:
    model = argument_utils.gpt_config_from_args(args)
    if compat.SERIES < (0, 21):
        config = argument_utils.pretrain_cfg_container_from_args(args, model)
        if compat.SERIES == (0, 20):  # in this series alone, the script builds the tokenizer
            global_vars.set_run_config(config)
            global_vars.initialize_runtime_services(args, training=True)
            argument_utils.resolve_tokenizer_vocab_size(config, args.padded_vocab_size)
        return config
    data = argument_utils.gpt_data_config_from_args(data_args)
    config = argument_utils.pretrain_cfg_container_from_args(args, model, data_cfg=data)
    global_vars.set_run_config(config)
    config.validate()
    return config


def _get_embedding_ranks(args: Namespace, transformer: Any, pp_ranks: list[int]) -> list[int]:
    """Return those of `pp_ranks` that hold the input embedding or a copy of it."""
    tied_ranks = [] if args.untie_embeddings_and_output_weights else [pp_ranks[-1]]
    return sorted({pp_ranks[0], *tied_ranks, *get_mtp_ranks(pp_ranks, transformer)})


if __name__ == "__main__":
    main()
