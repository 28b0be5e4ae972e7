"""Ridge regression from running sums, whose memory does not depend on the token count."""

import torch
from torch import Tensor

PENALTIES = (0.03, 0.1, 0.3, 1.0, 3.0)  # relative to the mean diagonal of the Gram matrix
VALIDATION_INTERVAL = 4


class RidgeRegression:
    """Solves for the update to `weight` that best predicts the output errors from the inputs.

    Every VALIDATION_INTERVAL-th window is used to select the penalty. If no penalty lowers the
    validation error, the update is zero.
    """

    def __init__(self, weight: Tensor) -> None:
        outputs, inputs = weight.shape
        self.grams = torch.zeros(2, inputs, inputs, dtype=torch.float32, device=weight.device)
        self.crosses = torch.zeros(2, inputs, outputs, dtype=torch.float32, device=weight.device)

    def add_window(self, window: int, inputs: Tensor, errors: Tensor) -> None:
        split = int(window % VALIDATION_INTERVAL == VALIDATION_INTERVAL - 1)
        inputs, errors = inputs.flatten(0, -2), errors.flatten(0, -2)
        self.grams[split].addmm_(inputs.T, inputs)
        self.crosses[split].addmm_(inputs.T, errors)

    def solve_update(self) -> Tensor:
        def compute_validation_error(penalty: float) -> float:
            update = solve_ridge(self.grams[0], self.crosses[0], penalty)
            return (update * (self.grams[1] @ update - 2 * self.crosses[1])).sum().item()

        error, penalty = min((compute_validation_error(penalty), penalty) for penalty in PENALTIES)
        if not error < 0:
            return torch.zeros_like(self.crosses[0].T)
        return solve_ridge(self.grams.sum(0), self.crosses.sum(0), penalty).T


def solve_ridge(gram: Tensor, cross: Tensor, penalty: float) -> Tensor:
    """Solve (`gram` + `penalty` * mean diagonal) X = `cross`. Leading dimensions are batches."""
    gram = gram.clone()
    diagonal = gram.diagonal(dim1=-2, dim2=-1)
    diagonal += (penalty * diagonal.mean(-1, keepdim=True)).clamp_min(1e-20)
    return torch.linalg.solve(gram, cross)
