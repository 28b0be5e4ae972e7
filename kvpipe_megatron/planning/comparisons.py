"""Several plans side by side: against the alternatives, across budgets, and after a change."""

from contextlib import suppress
from dataclasses import dataclass, replace

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.planning.cost.chunk_lengths import compute_chunk_lengths
from kvpipe_megatron.planning.estimate import Estimate, compute_step_time, estimate
from kvpipe_megatron.planning.heuristics import find_eligible_layers
from kvpipe_megatron.planning.job import Job
from kvpipe_megatron.planning.options import MAX_SEQ_CHUNKS, REPARTITIONS, STRATEGIES, PlanOptions
from kvpipe_megatron.planning.plan import Plan
from kvpipe_megatron.planning.planner import (
    build_unshared_options,
    make_plan,
    make_stock_plan,
    make_sweep_plans,
    restrict_options,
)
from kvpipe_megatron.planning.sharing import Sharing, build_sharing

BEST_STOCK = "best stock"
MAX_SWEEP_POINTS = 65
MIN_DOUBLING_GAIN = 0.01  # of the baseline's step time
MIN_CHUNK_TOKENS = 512  # with fewer tokens in a chunk, an accelerator's matmuls are memory-bound


@dataclass(frozen=True, kw_only=True)
class EvaluatedPlan:
    name: str
    plan: Plan
    estimate: Estimate

    @property
    def objective(self) -> float:
        """The value that the strategy `exact` minimises."""
        sharing_cost = self.plan.options.min_gain * len(self.plan.sharing.layers)
        return 1 - self.estimate.step_time_saving + sharing_cost


@dataclass(frozen=True, kw_only=True)
class Comparison:
    rows: tuple[EvaluatedPlan, ...]
    errors: tuple[tuple[str, str], ...] = ()  # the name and the message of each row without a plan

    @property
    def best_stock(self) -> EvaluatedPlan | None:
        return next((row for row in self.rows if row.name == BEST_STOCK), None)


@dataclass(frozen=True, kw_only=True)
class SweepPoint(EvaluatedPlan):
    budget: int


@dataclass(frozen=True, kw_only=True)
class Sweep:
    points: tuple[SweepPoint, ...]  # by budget, without those for which no plan fits in memory
    best: SweepPoint  # by `objective`
    fastest: SweepPoint
    best_stock: EvaluatedPlan | None


@dataclass(frozen=True, kw_only=True)
class Drift:
    stored: EvaluatedPlan  # on the job that it was made for
    current: EvaluatedPlan  # transferred to the new job
    best: EvaluatedPlan  # planned for the new job
    best_stock: EvaluatedPlan | None  # for the new job

    @property
    def is_partition_kept(self) -> bool:
        return self.current.plan.partition == self.stored.plan.partition

    @property
    def has_drifted(self) -> bool:
        current, best = self.current.plan, self.best.plan
        return (current.sharing, current.partition) != (best.sharing, best.partition)

    @property
    def regret(self) -> float:
        """The relative extra step time of `current`: negative if its layers miss `min_gain`."""
        return self.current.estimate.step_time / self.best.estimate.step_time - 1


def evaluate_plan(name: str, plan: Plan) -> EvaluatedPlan:
    """Return `plan` with its estimate, labelled `name`."""
    return EvaluatedPlan(name=name, plan=plan, estimate=estimate(plan))


def compute_mfu_gain(prediction: Estimate) -> float:
    """Return the relative MFU gain of `prediction` over its baseline. This needs no hardware."""
    flops_ratio = sum(prediction.stage_flops) / sum(prediction.baseline.stage_flops)
    return flops_ratio / (1 - prediction.step_time_saving) - 1


def evaluate_best_stock(
    job: Job, options: PlanOptions, *, at_launch: bool = False
) -> EvaluatedPlan | None:
    """Return the fastest layout and interleaving with which the host runs `job` by itself.

    `options` give the costs and the memory limit, and `at_launch` is as for `make_plan`. Return
    None if nothing fits in memory.
    """
    with suppress(KVPipeError):
        return evaluate_plan(BEST_STOCK, make_stock_plan(job, options, at_launch=at_launch))
    return None


def compare_with_alternatives(plan: Plan, *, search: bool = True) -> Comparison:
    """Return the stock plans, with `search` the best partition and Algorithm 1, and last `plan`."""
    options = replace(plan.options, interleave="keep")
    variants = {
        "best partition": build_unshared_options(options),
        "Algorithm 1": replace(options, strategy="balanced", repartition="off", layers=None),
    }
    others = _build_comparison(plan.job, options, variants if search else {})
    return replace(others, rows=(*others.rows, evaluate_plan("this plan", plan)))


def compare_strategies(job: Job, options: PlanOptions) -> Comparison:
    """Plan `job` under `options` with each strategy, each granularity, then `interleave auto`."""
    fixed = replace(options, layers=None, repartition="off", interleave="keep")
    variants = {strategy: replace(fixed, strategy=strategy) for strategy in reversed(STRATEGIES)}
    if options.layers is not None:
        variants["given layers"] = options
    variants["best partition"] = build_unshared_options(fixed)
    finest = REPARTITIONS.index(restrict_options(job, options).repartition)
    for granularity in ("layers", *REPARTITIONS[REPARTITIONS.index("halves") : finest + 1]):
        variants[f"exact + {granularity}"] = replace(
            fixed, strategy="exact", repartition=granularity
        )
    if options.interleave == "auto":
        variants["exact + interleave"] = replace(options, strategy="exact", layers=None)
    return _build_comparison(job, options, variants)


def recommend_seq_chunks(plan: Plan) -> int:
    """Return the `seq_chunks` for `plan` past which doubling gains too little. 1 means 1F1B."""
    chunk_count, min_gain = 1, MIN_DOUBLING_GAIN * compute_step_time(plan.baseline)
    step_time = compute_step_time(replace(plan, options=plan.options.with_1f1b_schedule))
    while 2 * chunk_count <= MAX_SEQ_CHUNKS:
        options = replace(plan.options, schedule="seq1f1b", seq_chunks=2 * chunk_count)
        try:
            min_length = min(compute_chunk_lengths(plan.job, options))
            next_step_time = compute_step_time(replace(plan, options=options))
        except KVPipeError:  # more chunks than the sequence or the simulator allows
            break
        min_tokens = min_length * plan.job.workload.micro_batch_size
        if min_tokens < MIN_CHUNK_TOKENS or step_time - next_step_time < min_gain:
            break
        chunk_count, step_time = 2 * chunk_count, next_step_time
    return chunk_count


def sweep_budgets(job: Job, options: PlanOptions) -> Sweep:
    """Plan `job` at each budget from 0 to `options.max_shared`, sampling a long range evenly.

    `min_gain` and `epsilon` are 0 during the search, so that only the budget limits sharing.
    """
    eligible_count = len(find_eligible_layers(job.model, options.min_depth))
    max_budget = min(options.get_sharing_budget(len(job.model.layers)), eligible_count)
    budgets = {max_budget * index // (MAX_SWEEP_POINTS - 1) for index in range(MAX_SWEEP_POINTS)}
    relaxed = replace(options, layers=None, min_gain=0.0, epsilon=0.0)
    points = []
    for budget, found in make_sweep_plans(job, relaxed, sorted(budgets)).items():
        plan = replace(found, options=options)
        points.append(
            SweepPoint(name=options.strategy, budget=budget, plan=plan, estimate=estimate(plan))
        )
    return Sweep(
        points=tuple(points),
        best=min(points, key=lambda point: point.objective),
        fastest=min(points, key=lambda point: point.estimate.step_time),
        best_stock=evaluate_best_stock(job, options),
    )


def transfer_plan(stored: Plan, job: Job, options: PlanOptions) -> Plan:
    """Apply the shared layers of `stored` to `job`, and its partition if that moved and applies."""
    sharing = build_sharing(job.model, stored.sharing.layers)
    if stored.partition != stored.job.partition and stored.job.partition.has_same_shape(
        job.partition
    ):
        with suppress(KVPipeError):  # its slices or virtual stages need another TP or batch size
            return Plan(job=job, partition=stored.partition, sharing=sharing, options=options)
    return Plan(job=job, partition=job.partition, sharing=sharing, options=options)


def compute_drift(
    stored: Plan, job: Job, options: PlanOptions, *, at_launch: bool = False
) -> Drift:
    """Compare `stored` on a changed `job` with `make_plan(job, options, at_launch=at_launch)`."""
    return Drift(
        current=evaluate_plan("stored plan, now", transfer_plan(stored, job, options)),
        best=evaluate_plan("best now", make_plan(job, options, at_launch=at_launch)),
        stored=evaluate_plan("stored plan, as made", stored),
        best_stock=evaluate_best_stock(job, options, at_launch=at_launch),
    )


def _build_comparison(
    job: Job, options: PlanOptions, variants: dict[str, PlanOptions]
) -> Comparison:
    unchanged = Plan(job=job, partition=job.partition, sharing=Sharing(), options=options)
    rows, errors = [evaluate_plan("stock", unchanged.baseline)], []
    if best_stock := evaluate_best_stock(job, options):
        rows.append(best_stock)
    if options.schedule == "seq1f1b":
        rows.append(evaluate_plan("Seq1F1B alone", unchanged))
    for name, variant in variants.items():
        try:
            rows.append(evaluate_plan(name, make_plan(job, variant)))
        except KVPipeError as error:
            errors.append((name, str(error)))
    return Comparison(rows=tuple(rows), errors=tuple(errors))
