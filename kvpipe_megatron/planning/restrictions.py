"""The feature table applied to a job and to a plan."""

from collections.abc import Iterator
from contextlib import contextmanager

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.planning.capabilities import (
    NONE,
    SLICES,
    Capability,
    UnsupportedFeature,
    UnsupportedFeatureError,
    get_allowed_capabilities,
    select_violations,
    validate_capabilities,
)
from kvpipe_megatron.planning.features.table import find_unsupported_features
from kvpipe_megatron.planning.job import Job
from kvpipe_megatron.planning.model import (
    Attention,
    Experts,
    LatentAttention,
    Mamba,
    Mlp,
    ModelShape,
)
from kvpipe_megatron.planning.options import PlanOptions
from kvpipe_megatron.planning.partition import Partition, StageBoundary
from kvpipe_megatron.planning.plan import Plan

SLICE_CAPABILITIES = (Capability.SLICE_ATTENTION, Capability.SLICE_MLP)  # by `sublayer % 2`


def find_job_restrictions(job: Job) -> tuple[UnsupportedFeature, ...]:
    """Return what the settings, the model structure and the sizes of `job` rule out."""
    layers = set(job.model.layers)
    mixers, mlps = [layer.mixer for layer in layers], [layer.mlp for layer in layers]
    structure = {
        "multi_latent_attention": any(isinstance(mixer, LatentAttention) for mixer in mixers),
        "is_hybrid_model": is_hybrid_model(job.model),
        "has_encoder": any(layer.cross_attention for layer in layers)
        or not all(getattr(mixer, "causal", True) for mixer in mixers),
        "num_experts": max((mlp.count for mlp in mlps if isinstance(mlp, Experts)), default=0),
        "mtp_num_layers": job.model.mtp_layers,
        "virtual_pipeline_model_parallel_size": job.partition.virtual_stages,
        "context_parallel_size": job.workload.cp,
    }
    # `--cp` and `--virtual-stages` may have changed these sizes since the settings were read.
    current = (
        feature
        for feature in job.unsupported_features
        if feature.name not in structure or Capability.MOVE in feature.blocks
    )
    features = [*find_unsupported_features(structure.get), *current]
    mtp_layers, last_mlp = job.model.mtp_layers, job.model.layers[-1].mlp
    if mtp_layers and has_experts(job) and not isinstance(last_mlp, Experts):
        reason = (
            "the last layer is dense, but on a stage without decoder layers Megatron would build "
            "multi-token prediction with experts"
        )
        features.append(
            UnsupportedFeature("mtp_num_layers", str(mtp_layers), reason, Capability.MOVE)
        )
    return tuple(dict.fromkeys(features))


def get_requested_capabilities(options: PlanOptions) -> Capability:
    """Return what `options` request explicitly, and do not leave to the planner."""
    cuts = Capability.MOVE | Capability.CUT
    # Either kind of slice satisfies `slices`, so `find_plan_blockers` validates that request.
    by_granularity = {"layers": Capability.MOVE, "halves": cuts, "slices": cuts}
    shares = not options.searches_shared_layers and options.layers != ()
    return (
        by_granularity.get(options.repartition, NONE)
        | (Capability.SHARE if shares else NONE)
        | (Capability.SEQ1F1B if options.schedule == "seq1f1b" else NONE)
    )


@contextmanager
def report_request_violations(job: Job, options: PlanOptions) -> Iterator[None]:
    """If planning fails, list in its error every setting that rules out what `options` request."""
    try:
        yield
    except UnsupportedFeatureError:
        raise
    except KVPipeError as error:
        requested = get_requested_capabilities(options)
        validate_capabilities(find_job_restrictions(job), requested, suffix=f"\n{error}")
        raise


def get_partition_capabilities(partition: Partition) -> Capability:
    """Return what the boundaries of `partition` need: a cut, and each kind of slice."""
    required = NONE if partition.has_whole_layers else Capability.CUT
    for boundary in partition.boundaries:
        if boundary.offset:
            required |= SLICE_CAPABILITIES[boundary.sublayer % 2]
    return required


def get_required_capabilities(plan: Plan) -> Capability:
    """Return the capabilities that running `plan` needs."""
    partition, baseline = plan.partition, plan.job.partition
    return (
        get_partition_capabilities(partition)
        | (Capability.MOVE if partition != baseline else NONE)
        | (Capability.INTERLEAVE if partition.virtual_stages != baseline.virtual_stages else NONE)
        | (Capability.SHARE if plan.sharing.layers else NONE)
        | (Capability.SEQ1F1B if plan.options.schedule == "seq1f1b" else NONE)
    )


def find_plan_blockers(plan: Plan) -> tuple[UnsupportedFeature, ...]:
    """Return every setting for which a launch rejects `plan`. It is trainable if there is none."""
    features, required = list(find_job_restrictions(plan.job)), get_required_capabilities(plan)
    if plan.options.repartition == "slices" and not get_allowed_capabilities(features) & SLICES:
        required |= SLICES
    stages = plan.partition.stages
    if has_experts(plan.job) and any(lacks_layer_spec(stage.start, stage.stop) for stage in stages):
        reason = "Megatron gives no layer spec to a MoE stage that holds only one attention"
        features.append(UnsupportedFeature("num_experts", "set", reason, Capability.CUT))
    if _has_partial_segment(plan.partition, get_recompute_segment_layers(plan.job)):
        features += [
            feature._replace(blocks=Capability.MOVE)
            for feature in features
            if feature.name == "recompute_num_layers"
        ]
    return select_violations(features, required)


def get_sliceable_sublayers(job: Job) -> tuple[bool, ...]:
    """Return whether each sublayer of `job` has a kind and a width that can be sliced.

    Each tensor-parallel rank cuts its own shard, so it needs two KV groups or FFN columns.
    The feature table's restrictions apply in addition.
    """
    model, tp = job.model, job.workload.tp
    kinds = Attention if has_experts(job) else Attention | Mlp
    sublayers = (sublayer for layer in model.layers for sublayer in (layer.mixer, layer.mlp))
    return tuple(
        isinstance(sublayer, kinds) and width % tp == 0 and width >= 2 * tp
        for sublayer, width in zip(sublayers, model.sublayer_widths, strict=True)
    )


def lacks_layer_spec(start: StageBoundary, stop: StageBoundary) -> bool:
    """Return whether the stage from `start` to `stop` is not empty, but holds no MLP's end.

    With experts, Megatron builds a spec for each layer of its layout, and such a stage has none.
    """
    return start < stop and start.layer == stop.layer


def _has_partial_segment(partition: Partition, segment_layers: int) -> bool:
    """A layer that is cut is built on each of its stages."""
    built_layers = ({sublayer // 2 for sublayer in stage.sublayers} for stage in partition.stages)
    return any(len(layers) % segment_layers for layers in built_layers)


def is_hybrid_model(model: ModelShape) -> bool:
    """Return whether `model` has a Mamba or a one-sublayer layer. A no-op layer has no sublayer."""
    return any(
        isinstance(layer.mixer, Mamba) or (layer.mixer is None) != (layer.mlp is None)
        for layer in model.layers
    )


def has_experts(job: Job) -> bool:
    return any(isinstance(layer.mlp, Experts) for layer in job.model.layers)


def get_recompute_segment_layers(job: Job) -> int:
    """Return the number that the layer count of each stage of `job` must be a multiple of.

    Before 0.17, uniform recompute indexes past the end of a stage that its segments do not divide.
    """
    layer_count = job.workload.recompute_layers if job.workload.recompute == "uniform" else 1
    divides = all(count % (2 * layer_count) == 0 for count in job.partition.sublayer_counts)
    return layer_count if divides else 1
