"""Train the shared layers' query and output projections to match the original model's logits."""

import torch
from torch import Tensor
from torch.nn.functional import kl_div

from kvpipe_megatron.conversion.activations import ActivationBuffer
from kvpipe_megatron.evaluation.metrics import LOGIT_ROWS
from kvpipe_megatron.evaluation.progress import track_progress

LEARNING_RATE = 0.002  # relative to each weight's RMS, which differs tenfold between models


def get_trainable_weights(student: ActivationBuffer, sources: list[int]) -> list[Tensor]:
    shared = (student.decoder.layers[i].self_attn for i, s in enumerate(sources) if s != i)
    return [linear.weight for module in shared for linear in (module.q_proj, module.o_proj)]


def distill_logits(
    student: ActivationBuffer, start: int, teacher: ActivationBuffer, sources: list[int], steps: int
) -> None:
    """Run `steps` Adam steps of one window each. `student` holds the inputs of layer `start`.

    `teacher` holds the last layer's outputs, which determine its logits without a second model.
    """
    weights = get_trainable_weights(student, sources)
    masters = [weight.to(torch.float32, copy=True) for weight in weights]
    optimizer = torch.optim.Adam(
        {"params": [master], "lr": LEARNING_RATE * master.square().mean().sqrt().item()}
        for master in masters
    )
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps)
    order = torch.randperm(len(student), generator=torch.Generator().manual_seed(0)).tolist()
    for weight in weights:
        weight.requires_grad_()
    for step in track_progress(range(steps), "Distilling"):
        window = order[step % len(order)]
        with torch.enable_grad():
            output = student.forward_layers(student[window], range(start, len(sources)), sources)
            output_grad = _compute_kl_gradient(student, output, teacher[window])
            gradients = torch.autograd.grad(output, weights, output_grad)
        for master, gradient in zip(masters, gradients, strict=True):
            master.grad = gradient.float()
        optimizer.step()
        scheduler.step()
        for weight, master in zip(weights, masters, strict=True):
            weight.data.copy_(master)
    for weight in weights:
        weight.requires_grad_(False)


def _compute_kl_gradient(student: ActivationBuffer, output: Tensor, target: Tensor) -> Tensor:
    """Return the KL divergence's gradient for `output`, computing LOGIT_ROWS logits at a time."""

    def compute_log_probs(rows: Tensor) -> Tensor:
        return student.model.lm_head(student.decoder.norm(rows)).float().log_softmax(-1)

    gradients: list[Tensor] = []
    for rows, targets in zip(output.split(LOGIT_ROWS, 1), target.split(LOGIT_ROWS, 1), strict=True):
        rows = rows.detach().requires_grad_()
        divergence = kl_div(
            compute_log_probs(rows), compute_log_probs(targets), reduction="sum", log_target=True
        )
        gradients += torch.autograd.grad(divergence, rows)
    return torch.cat(gradients, dim=1)
