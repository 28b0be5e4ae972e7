"""Results as records for `--json`. Keys are never removed. A value that needs hardware is null."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from kvpipe_megatron.planning import comparisons
from kvpipe_megatron.planning.capabilities import Capability, UnsupportedFeature
from kvpipe_megatron.planning.comparisons import Comparison, Drift, EvaluatedPlan, Sweep
from kvpipe_megatron.planning.cost.cost_model import group_by_stage
from kvpipe_megatron.planning.estimate import Estimate, Prediction
from kvpipe_megatron.planning.job import Job
from kvpipe_megatron.planning.options import PlanOptions, format_option_value
from kvpipe_megatron.planning.partition import Partition
from kvpipe_megatron.planning.plan import Plan
from kvpipe_megatron.planning.planner import fits_in_memory
from kvpipe_megatron.planning.recommendations import find_search_limits
from kvpipe_megatron.planning.restrictions import find_plan_blockers
from kvpipe_megatron.report.formatting import compute_layers_per_stage
from kvpipe_megatron.report.launch_flags import build_launch_flags

Record = dict[str, Any]


def build_job_record(job: Job, options: PlanOptions) -> Record:
    """Return the keys that describe `job` and `options`."""
    return {
        "model": job.model.name,
        "num_layers": len(job.model.layers),
        "pp": job.partition.pp,
        "virtual_stages": job.partition.virtual_stages,
        "workload": asdict(job.workload),
        "options": {
            name: value if isinstance(value, int | float | None) else format_option_value(value)
            for name, value in vars(options).items()
        },
    }


def build_plan_record(plan: Plan, prediction: Estimate, plan_file: str | None = None) -> Record:
    """Return the keys that describe `plan`, saved in `plan_file`, and its `prediction`."""
    baseline, blockers = prediction.baseline, find_plan_blockers(plan)
    chunk_count = comparisons.recommend_seq_chunks(plan) if prediction.chunk_lengths else None
    stages, widths = plan.partition.stages, plan.job.model.sublayer_widths
    shared = group_by_stage(plan.partition.cuts, plan.sharing.layers)
    return {
        "stages": _build_stage_records(
            plan.partition,
            slices=[[part._asdict() for part in stage.get_slices(widths)] for stage in stages],
            shared_layers=shared,
            flops=prediction.stage_flops,
            boundary_bytes=prediction.boundary_bytes,
            crossing_bytes=prediction.crossing_bytes,
        ),
        "baseline_stages": _build_stage_records(plan.job.partition, flops=baseline.stage_flops),
        "sources": [source for _, source in plan.sharing.pairs],
        **_build_metrics(plan, prediction),
        "chunk_lengths": prediction.chunk_lengths,
        "recommended_seq_chunks": chunk_count,
        "baseline_fir": baseline.fir,
        "baseline_virtual_stages": plan.job.partition.virtual_stages,
        "baseline_idle": baseline.idle,
        "baseline_bubble": baseline.bubble,
        "baseline_step_seconds": baseline.step_seconds,
        "baseline_mfu": baseline.mfu,
        "memory": _build_memory_records(prediction),
        "baseline_memory": _build_memory_records(baseline),
        "trainable": not blockers,
        "untrainable_reason": "; ".join(map(str, blockers)) or None,
        "unsupported_features": list(map(_build_feature_record, blockers)),
        "limited_by": list(map(_build_feature_record, find_search_limits(plan))),
        "flags": build_launch_flags(plan, plan_file),
    }


def build_row_record(row: EvaluatedPlan) -> Record:
    """Return the name and the metrics of `row`."""
    return {"name": row.name, **_build_metrics(row.plan, row.estimate)}


def build_comparison_record(comparison: Comparison) -> Record:
    """Return the rows and the errors of `comparison`."""
    return {
        "plans": [build_row_record(row) for row in comparison.rows],
        "refused": [{"name": name, "reason": reason} for name, reason in comparison.errors],
        "best_stock": _build_stock_record(comparison.best_stock),
    }


def build_sweep_record(sweep: Sweep) -> Record:
    """Return the metrics at each budget of `sweep`."""
    points = [{"budget": p.budget, **_build_metrics(p.plan, p.estimate)} for p in sweep.points]
    return {
        "points": points,
        "best_budget": sweep.best.budget,
        "fastest_budget": sweep.fastest.budget,
        "best_stock": _build_stock_record(sweep.best_stock),
    }


def build_drift_record(drift: Drift, plan_file: str | None) -> Record:
    """Return the three plans of `drift`, of which the best is saved in `plan_file`."""
    stored = drift.stored.plan
    return {
        "made_for": build_job_record(stored.job, stored.options),
        "drifted": drift.has_drifted,
        "regret": drift.regret,
        "kept_partition": drift.is_partition_kept,
        "stored": build_plan_record(stored, drift.stored.estimate),
        "current": build_plan_record(drift.current.plan, drift.current.estimate),
        "best": build_plan_record(drift.best.plan, drift.best.estimate, plan_file),
        "best_stock": _build_stock_record(drift.best_stock),
    }


def _build_stock_record(row: EvaluatedPlan | None) -> Record | None:
    return build_row_record(row) | {"flags": build_launch_flags(row.plan)} if row else None


def _build_feature_record(feature: UnsupportedFeature) -> Record:
    blocks = [str(member.name).lower() for member in Capability if member in feature.blocks]
    return {"name": feature.name, "reason": feature.reason, "blocks": blocks}


def _build_metrics(plan: Plan, prediction: Estimate) -> Record:
    memory = prediction.memory
    return {
        "shared_layers": plan.sharing.layers,
        "layers_per_stage": compute_layers_per_stage(plan.partition, plan.job.model),
        "virtual_stages": plan.partition.virtual_stages,
        "fir": prediction.fir,
        "step_time_saving": prediction.step_time_saving,
        "kv_cache_saving": prediction.kv_cache_saving,
        "idle": prediction.idle,
        "bubble": prediction.bubble,
        "mfu_gain": comparisons.compute_mfu_gain(prediction),
        "step_seconds": prediction.step_seconds,
        "mfu": prediction.mfu,
        "peak_memory_bytes": max(rank.total for rank in memory) if memory else None,
        "fits": fits_in_memory(plan) if plan.options.memory_gib else None,
    }


def _build_stage_records(partition: Partition, **columns: Sequence[object]) -> list[Record]:
    return [
        {
            "rank": stage.rank,
            "virtual_stage": stage.virtual_stage,
            "layers": list(stage.layers),
            "mlp_layers": list(stage.mlp_layers),
            **{name: values[index] for name, values in columns.items()},
        }
        for index, stage in enumerate(partition.stages)
    ]


def _build_memory_records(prediction: Prediction) -> list[Record] | None:
    if prediction.memory is None:
        return None
    return [
        {"rank": rank, "state_bytes": state, "activation_bytes": activations}
        for rank, (state, activations) in enumerate(prediction.memory)
    ]
