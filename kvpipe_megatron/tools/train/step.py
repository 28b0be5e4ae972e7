"""The two callbacks that Megatron's training loop needs for a GPT model."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.rerun_state_machine import get_rerun_state_machine
from megatron.core.utils import get_attr_wrapped_model, get_batch_on_this_cp_rank
from megatron.training import get_args

from kvpipe_megatron.tools.train.data import is_data_rank

_BATCH_KEYS = ("tokens", "position_ids", "attention_mask", "labels", "loss_mask")


def forward_step(data_iterator: Iterator[dict[str, Any]], model: Any) -> tuple[Any, Any]:
    batch: dict[str, Any] = dict.fromkeys(_BATCH_KEYS)
    if is_data_rank(get_attr_wrapped_model(model, "vp_stage")):
        sample = next(data_iterator)
        batch.update({key: sample[key].cuda(non_blocking=True) for key in batch if key in sample})
        group = parallel_state.get_context_parallel_group()
        batch = get_batch_on_this_cp_rank(batch, False, cp_group=group)
    output = model(
        batch["tokens"],
        batch["position_ids"],
        batch["attention_mask"],
        labels=batch["labels"],
        loss_mask=batch["loss_mask"],
    )
    return output, partial(_compute_loss, batch["loss_mask"])


def _compute_loss(loss_mask: Any, token_losses: Any) -> tuple[Any, Any, dict[str, Any]]:
    """Return the summed loss, its token count, and both again for the log."""
    total = (token_losses.float() * loss_mask).sum()
    token_count = loss_mask.sum()
    if get_args().check_for_nan_in_loss_and_grad:
        get_rerun_state_machine().validate_result(
            result=total,
            rejection_func=lambda loss: not torch.isfinite(loss),
            message="the loss is NaN or infinite",
        )
    return total, token_count.int(), {"lm loss": torch.stack([total.detach(), token_count])}
