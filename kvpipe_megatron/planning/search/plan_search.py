"""Runs the searches that can affect a plan: by granularity, virtual stages and sharing.

A search is skipped if its lower bound or its quick estimate is too far from the plan so far.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from math import inf

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.planning.cost.cost_model import CostModel, get_cost_model
from kvpipe_megatron.planning.cost.memory import get_memory_model
from kvpipe_megatron.planning.job import Job
from kvpipe_megatron.planning.options import PlanOptions
from kvpipe_megatron.planning.search.evaluator import simulate_candidate
from kvpipe_megatron.planning.search.relaxation import solve_relaxation
from kvpipe_megatron.planning.search.selection import (
    GRANULARITIES,
    ScoredCandidate,
    select_candidate,
)
from kvpipe_megatron.planning.search.single_search import (
    build_unshared_options,
    find_fastest_candidate,
    find_optional_layers,
    get_baseline_step_time,
    get_given_layers,
    get_memory_limit,
)
from kvpipe_megatron.planning.search.space import Candidate, SearchSpace, is_small_job
from kvpipe_megatron.planning.search.tie_breaking import break_near_ties

MAX_VIRTUAL_STAGES = 4
NEAR_TIE = 0.1  # of min-move-gain. It is also what each further virtual stage must save
BOUND_ERROR = 0.0005  # the relaxation averages over the sublayers, so its bound is not strict
MIN_ROUNDING_LOSS = 0.003  # of the baseline step time
MAX_INTERLEAVED_SIZE = 2**17  # stages x micro-batches of a schedule that is not the job's own
QUICK_ERROR = 0.02  # of the baseline step time: how much a full search may gain on a quick one

_SearchKey = tuple[object, int, int]  # the option `layers`, virtual stages, granularity


class PlanSearch:
    def __init__(
        self, job: Job, options: PlanOptions, at_launch: bool, effort: int, requests_slices: bool
    ) -> None:
        """Search `job` under restricted `options`. The rest is as for `find_fastest_candidate`.

        If `requests_slices`, slices need not save min-move-gain over cuts between sublayers.
        """
        self._job, self._options, self._at_launch, self._effort = job, options, at_launch, effort
        self._requests_slices, self._own_count = requests_slices, job.partition.virtual_stages
        self._covered: set[_SearchKey] = set()
        self._values: dict[_SearchKey, int] = {}
        self._memory_limit = get_memory_limit(job, options, at_launch)
        self._baseline_step_time = baseline = get_baseline_step_time(job, options)
        self._min_move_gain = round(options.min_move_gain * baseline)
        self._near_tie = round(NEAR_TIE * self._min_move_gain)
        self._shared_layer_cost = (
            round(options.min_gain * baseline) * options.searches_shared_layers
        )

    def find_plan(self) -> Candidate:
        """Return the best candidate that meets the minimum gains."""
        own = self._own_count
        best, slack = self._select_candidate(self._list_virtual_stage_counts())
        max_value = inf if best.overflow else best.value + self._min_move_gain
        if best.virtual_stages != own and self._can_reach_value(self._options, own, max_value):
            kept, kept_slack = self._select_candidate([own])
            if kept[:2] < (best.overflow, best.value + max(1, self._min_move_gain)):
                best, slack = kept, kept_slack
        granularity = GRANULARITIES[best.granularity]
        if granularity in ("off", "slices") or not self._near_tie:
            return best.candidate
        costs = self._get_costs(best.virtual_stages)
        space = SearchSpace(costs, granularity, given=best.candidate.shared)
        return break_near_ties(space, best.candidate, best.step_time + min(slack, self._near_tie))

    def _list_virtual_stage_counts(self) -> list[int]:
        """Return the counts that Megatron accepts, the most promising first."""
        job, counts = self._job, {self._own_count}
        for count in range(1, MAX_VIRTUAL_STAGES + 1) if self._options.interleave == "auto" else ():
            with suppress(KVPipeError):
                sizes = job.with_virtual_stages(count).partition.sublayer_counts
                is_possible = self._options.repartition != "off" or len(set(sizes)) == 1
                is_affordable = len(sizes) * job.workload.microbatches <= MAX_INTERLEAVED_SIZE
                if is_possible and is_affordable and len(sizes) <= sum(sizes):
                    counts.add(count)
        if len(counts) == 1 or self._options.repartition == "off":
            return sorted(counts)
        return sorted(counts, key=lambda count: (self._get_lower_bound(count), count))

    def _get_lower_bound(self, count: int) -> int:
        """Return a bound on the value with `count` virtual stages and nothing shared."""
        effort = max(1, self._effort)
        relaxation = solve_relaxation(self._get_costs(count), self._memory_limit, effort)
        return relaxation.lower_bound + (count - 1) * self._near_tie

    def _select_candidate(self, counts: Sequence[int]) -> tuple[ScoredCandidate, int]:
        """Return the selection among plans with these `counts` of virtual stages, and its slack."""
        # Options that do not affect a single search are reset, so that its result is reused.
        options = replace(self._options, interleave="keep", min_move_gain=0.0)
        pool: list[ScoredCandidate] = []
        finest = GRANULARITIES.index(options.repartition)
        for level in reversed(range(finest + 1)):
            narrowed = replace(options, repartition=GRANULARITIES[level])
            level_counts = [self._own_count] if level == 0 < finest else counts
            self._extend_pool(pool, narrowed, level_counts)
            # Sharing must beat the plans without it, and any plan must beat the best stock one.
            is_needed = level == 1 or any(scored.changes_model for scored in pool)
            if finest and options.searches_shared_layers and is_needed:
                unshared = build_unshared_options(narrowed, narrowed.repartition)
                self._extend_pool(pool, unshared, level_counts)
        return select_candidate(pool, self._min_move_gain, self._requests_slices)

    def _extend_pool(
        self, pool: list[ScoredCandidate], options: PlanOptions, counts: Sequence[int]
    ) -> None:
        """Add the searches under `options` and `counts` that may change the selection in `pool`."""
        level = GRANULARITIES.index(options.repartition)
        is_stock = level == 1 and options.layers == ()  # which every report searches in full
        # Slices follow the relaxation closely, and coarser cuts hardly ever come as close.
        is_rival = self._options.repartition == "slices" != options.repartition and not is_stock
        loss, estimates = is_rival * MIN_ROUNDING_LOSS * self._baseline_step_time, []
        for count in counts:
            is_first = not pool and (len(counts) == 1 or options.repartition == "slices")
            if is_small_job(self._get_costs(count).job) and count == self._own_count:
                pool.append(self._run_search(options, count, self._effort))
            elif pool and not self._can_reach_value(
                options, count, self._get_max_value(pool, level) - loss
            ):
                continue
            elif is_first or is_stock:
                pool.append(self._run_search(options, count, self._effort))
            elif not self._is_finer_level_too_slow(pool, options, count):
                estimates.append(self._run_search(options, count, effort=0))
        # Rounding to slices is accurate, and a narrower search only has to challenge the widest.
        is_final = options.repartition == self._options.repartition != "slices"
        is_final &= options.layers == self._options.layers
        error = QUICK_ERROR * self._baseline_step_time * is_final
        for index, quick in enumerate(sorted(estimates)[: 1 + is_final]):
            max_value = self._get_max_value(pool, level) + error if pool else inf
            # A full search that has ended at this granularity already covers it.
            is_covered = (options.layers, quick.virtual_stages, level) in self._covered
            if not is_covered and (quick.value <= max_value or (quick.overflow and not index)):
                pool.append(self._run_search(options, quick.virtual_stages, self._effort))
        pool += estimates

    def _is_finer_level_too_slow(
        self, pool: list[ScoredCandidate], options: PlanOptions, count: int
    ) -> bool:
        """Return whether the search under `options` and `count` missed `pool` with finer cuts."""
        level = GRANULARITIES.index(options.repartition)
        value = self._values.get((options.layers, count, level + 1))
        error = QUICK_ERROR / 4 * self._baseline_step_time
        return bool(level and value and pool and value > self._get_max_value(pool, level) + error)

    def _get_max_value(self, pool: list[ScoredCandidate], level: int) -> float:
        """Return the value above which a plan at granularity `level` cannot affect `pool`."""
        best = select_candidate(pool, self._min_move_gain, self._requests_slices)[0]
        is_exempt = self._requests_slices and best.candidate.offsets and level
        margin = self._min_move_gain if level < best.granularity and not is_exempt else 0
        return inf if best.overflow else best.value + margin

    def _can_reach_value(self, options: PlanOptions, count: int, max_value: float) -> bool:
        """Return whether a plan under `options` and `count` may have at most `max_value`."""
        if self._options.repartition == "off":
            return True
        costs = self._get_costs(count)
        bound = self._get_lower_bound(count)
        work = sum(costs.get_sublayer_times()) or 1

        def get_saving(layer: int) -> int:
            return bound * costs.get_sharing_saving(layer, False) // work

        optional = sorted(map(get_saving, find_optional_layers(costs, options, 0)), reverse=True)
        budget = options.get_sharing_budget(len(self._job.model.layers))
        saving = sum(max(0, each - self._shared_layer_cost) for each in optional[:budget])
        saving += sum(map(get_saving, get_given_layers(self._job, options)))
        return bound * (1 - BOUND_ERROR) - saving <= max_value

    def _run_search(self, options: PlanOptions, count: int, effort: int) -> ScoredCandidate:
        job, costs = self._job, self._get_costs(count)
        candidate = find_fastest_candidate(job, options, self._at_launch, effort, count).candidate
        step_time = simulate_candidate(costs, candidate)[0]
        peak = get_memory_model(costs).get_peak_bytes(*candidate) if self._memory_limit else 0
        chosen_count = len(candidate.shared) if options.searches_shared_layers else 0
        is_moved = options.repartition != "off" and candidate.cuts != job.partition.cuts
        is_cut = any(cut % 2 for cut in candidate.cuts)
        granularity = 3 if candidate.offsets else is_moved + is_cut
        level = GRANULARITIES.index(options.repartition)
        for coarser in range(granularity, level) if effort else ():
            self._covered.add((options.layers, count, coarser))
        value = step_time + chosen_count * self._shared_layer_cost + (count - 1) * self._near_tie
        if peak <= self._memory_limit:
            self._values[options.layers, count, level] = value
        return ScoredCandidate(
            overflow=max(0, peak - self._memory_limit),
            value=value,
            granularity=granularity,
            virtual_stages=count,
            step_time=step_time,
            changes_model=chosen_count > 0,
            candidate=candidate,
        )

    def _get_costs(self, count: int) -> CostModel:
        return get_cost_model(self._job.with_virtual_stages(count), self._options)
