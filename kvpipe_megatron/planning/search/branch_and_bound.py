"""Branch and bound over cuts between sublayers and shared layers together.

A simulated step's critical path is a sum over stages, and bounds the step of every other plan.
So each plan that is simulated rules out all whose sum along its path is no better than the best
so far. When no plan is left, the best is optimal.
"""

from operator import mul

from kvpipe_megatron.planning.search.constrained_paths import Constraint
from kvpipe_megatron.planning.search.evaluator import Evaluation, Evaluator
from kvpipe_megatron.planning.search.space import Candidate
from kvpipe_megatron.planning.search.stage_graph import StageCandidate, StageGraphBuilder


def search_neighborhood(evaluator: Evaluator, builder: StageGraphBuilder, radius: int) -> bool:
    """Search within `radius` of `evaluator`'s best candidate, and return whether it improved."""
    center = evaluator.best
    max_score = None if center.overflow else center.score
    paths = builder.build_neighborhood(center.candidate, radius, max_score)
    paths.add_constraint(_derive_constraint(evaluator, center))
    for stages in paths:
        cuts = (*(stage.start for stage in reversed(stages)), center.candidate.cuts[-1])
        shared = sorted(layer for stage in stages for layer in stage.shared)
        evaluation = evaluator.evaluate_candidate(Candidate(cuts, tuple(shared)))
        paths.add_constraint(_derive_constraint(evaluator, evaluation))
    return evaluator.best is not center


def _derive_constraint(evaluator: Evaluator, evaluation: Evaluation) -> Constraint[StageCandidate]:
    """Return a constraint that `evaluation` violates and any better plan meets.

    Level 0 is the last stage.
    """
    if evaluation.overflow:
        multipliers = evaluator.get_memory_path(evaluation.candidate)

        def get_memory_costs(level: int, stages: list[StageCandidate]) -> list[int]:
            return [stage.memory.get_weighted_sum(multipliers[~level]) for stage in stages]

        return Constraint(get_memory_costs, lambda: evaluator.space.memory_limit)

    def get_score_costs(level: int, stages: list[StageCandidate]) -> list[int]:
        counts, weight = evaluation.path[~level], evaluator.objective.time_weight
        return [sum(map(mul, stage.times, counts)) * weight + stage.penalty for stage in stages]

    return Constraint(get_score_costs, lambda: evaluator.best.score - 1)
