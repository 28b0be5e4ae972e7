"""Build the Job and the PlanOptions of a planning command from its inputs and size options."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.formats.argument_reader import ArgumentReader, format_flag
from kvpipe_megatron.formats.plan_options import parse_plan_options
from kvpipe_megatron.inputs.job_sources import JobSources, read_job_sources
from kvpipe_megatron.inputs.megatron.job import read_data_parallel_size, read_model, read_workload
from kvpipe_megatron.inputs.megatron.partition import (
    ASSIGNMENT_NAMES,
    STAGE_LIST_ARGUMENTS,
    VP_STAGES_PER_RANK,
    read_partition,
)
from kvpipe_megatron.inputs.megatron.settings import (
    describe_trained_weights,
    find_trained_weights,
    read_unsupported_features,
)
from kvpipe_megatron.inputs.megatron.unknown_arguments import MODEL_NAMES
from kvpipe_megatron.inputs.megatron.yaml_config import remove_overridden_arguments
from kvpipe_megatron.planning.features.table import UNKNOWN_SPEC_REASON
from kvpipe_megatron.planning.job import Job, Workload
from kvpipe_megatron.planning.model import ModelShape
from kvpipe_megatron.planning.options import PlanOptions
from kvpipe_megatron.planning.partition import Partition
from kvpipe_megatron.planning.plan import Plan
from kvpipe_megatron.planning.presets import PRESETS

_PP_ARGUMENT = "pipeline_model_parallel_size"
_ARGUMENTS_BY_OVERRIDE = {
    "tp": "tensor_model_parallel_size",
    "cp": "context_parallel_size",
    "ep": "expert_model_parallel_size",
    "dp": "data_parallel_size",
}


@dataclass(frozen=True, kw_only=True)
class JobOverrides:
    """A planning command's size options, such as --pp, which override the file and launch line."""

    pp: int | None = None
    virtual_stages: int | None = None
    seq_length: int | None = None
    microbatches: int | None = None
    micro_batch_size: int | None = None
    tp: int | None = None
    cp: int | None = None
    ep: int | None = None
    dp: int | None = None
    vocab_size: int | None = None

    def get_workload_sizes(self) -> dict[str, Any]:
        """Return the overrides that are set and are fields of Workload."""
        sizes = {name: size for name, size in asdict(self).items() if size is not None}
        return {name: size for name, size in sizes.items() if name in Workload.__annotations__}


@dataclass(frozen=True, kw_only=True)
class LoadedJob:
    job: Job
    options: PlanOptions
    saved_plan: Plan | None = None  # from a plan file; its job may differ from `job`
    saved_plan_path: str | None = None
    notes: tuple[str, ...] = ()  # assumptions and ignored inputs, to show to the user
    input_paths: tuple[Path, ...] = ()  # the files that were read, which no output may overwrite
    arguments: Mapping[str, Any] = field(default_factory=dict)  # Megatron's, unparsed


def load_job(
    model: str | Path | None = None,
    launch_line: Sequence[str] = (),
    overrides: JobOverrides | None = None,
    option_texts: Mapping[str, Any] | None = None,
) -> LoadedJob:
    """Load `model` (a preset, a config, its directory or a plan file), then apply `launch_line`.

    `overrides` and `option_texts` take precedence over both. The keys of `option_texts` are the
    fields of PlanOptions and `plan`, and None means unset.
    """
    overrides = overrides or JobOverrides()
    sources = read_job_sources(model, launch_line, option_texts or {})
    saved_plan = sources.saved_plan
    if sources.model or any(name in sources.arguments for name in MODEL_NAMES):
        job = _build_job(sources, overrides)
    elif saved_plan and not launch_line:
        job = _override_job(saved_plan.job, overrides, sources.notes)
    else:
        raise KVPipeError(
            f"No model is given. Name a preset ({', '.join(PRESETS)}), a config.json or a YAML "
            "file with num_layers and the other sizes, or paste Megatron's flags after --."
        )
    if profile_path := sources.arguments.get("kv_pipe_profile"):
        sources.input_paths.append(Path(str(profile_path)))
    options = parse_plan_options(sources.arguments, saved_plan.options if saved_plan else None)
    return LoadedJob(
        job=job if saved_plan else _protect_trained_weights(job, options, sources),
        options=options,
        saved_plan=saved_plan,
        saved_plan_path=sources.saved_plan_path,
        notes=tuple(sources.notes),
        input_paths=tuple(sources.input_paths),
        arguments=sources.arguments,
    )


def _protect_trained_weights(job: Job, options: PlanOptions, sources: JobSources) -> Job:
    """As at a launch, the planner shares no layer of a model that is loaded from a checkpoint."""
    name = find_trained_weights(sources.arguments)
    drops_weights = sources.arguments.get("kv_pipe_drop_kv_weights")
    if name is None or drops_weights or not options.searches_shared_layers:
        return job
    sources.notes.append(
        f"The checkpoint in {sources.format_name(name)} is not read. A launch keeps its shared "
        "layers, and its partition if it is tied to that."
    )
    feature = describe_trained_weights(name, sources.arguments[name])
    return replace(job, unsupported_features=(*job.unsupported_features, feature))


def _override_job(job: Job, overrides: JobOverrides, notes: list[str]) -> Job:
    """Apply `overrides` to the `job` of a plan file, and append any assumption to `notes`."""
    partition = job.partition
    pp = partition.pp if overrides.pp is None else overrides.pp
    vp_size = overrides.virtual_stages
    if vp_size is None:
        vp_size = partition.virtual_stages if pp > 1 else 1
    if (pp, vp_size) != (partition.pp, partition.virtual_stages):
        partition = _build_nearly_even_partition(job.model, pp, vp_size, notes)
    workload = replace(job.workload, **overrides.get_workload_sizes())
    model = _override_vocab_size(job.model, overrides)
    return replace(job, model=model, workload=workload, partition=partition)


def _build_job(sources: JobSources, overrides: JobOverrides) -> Job:
    model, arguments = _build_model(sources, overrides), sources.arguments
    workload = _build_workload(sources, overrides)
    features = read_unsupported_features(arguments | {"tensor_model_parallel_size": workload.tp})
    if any(feature.reason == UNKNOWN_SPEC_REASON for feature in features):
        sources.create_reader().raise_error(
            "spec",
            f"{UNKNOWN_SPEC_REASON}, so --kv-pipe leaves such a launch unchanged. If the other "
            "arguments describe those layers, plan without it and add the printed flags",
        )
    partition = _build_partition(model, sources, overrides)
    return Job(model=model, workload=workload, partition=partition, unsupported_features=features)


def _build_model(sources: JobSources, overrides: JobOverrides) -> ModelShape:
    arguments, model = sources.arguments, sources.model
    if model is None:
        if overrides.vocab_size is not None:
            arguments |= {"vocab_size": overrides.vocab_size, "padded_vocab_size": None}
            sources.flag_names.add("vocab_size")
        is_wordpiece = "WordPiece" in str(arguments.get("tokenizer_type"))
        if is_wordpiece or str(arguments.get("vocab_file")).endswith("vocab.txt"):
            sources.notes.append("The tokenizer looks like BERT's, but the costs are a decoder's.")
        return read_model(sources.create_reader(), sources.model_name)
    if conflicts := [name for name in MODEL_NAMES if arguments.get(name) is not None]:
        raise KVPipeError(
            f"{format_flag(conflicts[0])} describes the model, and so does {model.name}. Give "
            "either the model with only the job's flags, or only the complete launch line."
        )
    if overrides.pp is None and _PP_ARGUMENT not in arguments:
        raise KVPipeError(f"{model.name} does not specify the pipeline size. Add --pp N.")
    # Such a model is trained in bf16 and without dropout, unlike Megatron's defaults.
    arguments.setdefault("bf16", True)
    arguments.setdefault("hidden_dropout", 0)
    return _override_vocab_size(model, overrides)


def _override_vocab_size(model: ModelShape, overrides: JobOverrides) -> ModelShape:
    return model if overrides.vocab_size is None else replace(model, vocab=overrides.vocab_size)


def _build_workload(sources: JobSources, overrides: JobOverrides) -> Workload:
    sizes = overrides.get_workload_sizes()
    updates = {_ARGUMENTS_BY_OVERRIDE.get(name, name): size for name, size in sizes.items()}
    updates |= {} if overrides.pp is None else {_PP_ARGUMENT: overrides.pp}
    sources.flag_names |= set(updates)
    reader = sources.create_reader(**updates)
    if overrides.dp is None and reader.is_set("world_size"):
        try:
            dp = read_data_parallel_size(reader)
        except KVPipeError:  # the new sizes do not divide `world_size`, so keep the original DP
            dp = read_data_parallel_size(sources.create_reader())
        reader = sources.create_reader(**updates, data_parallel_size=dp)
    workload = read_workload(reader)
    uses_batch_size = reader.is_set("global_batch_size") and overrides.microbatches is None
    if uses_batch_size and not reader.is_set("data_parallel_size"):
        sources.notes.append(
            f"The number of devices is not given, so DP {workload.dp} is assumed, which makes "
            f"{workload.microbatches} micro-batches. Set --dp or --microbatches otherwise."
        )
    return workload


def _build_partition(model: ModelShape, sources: JobSources, overrides: JobOverrides) -> Partition:
    """Return the host's partition, or a nearly even one if `overrides` make that invalid."""
    reader, vp_size = sources.create_reader(), overrides.virtual_stages
    input_pp = reader.get_optional_int(_PP_ARGUMENT)
    pp = (input_pp or 1) if overrides.pp is None else overrides.pp
    updates = {_PP_ARGUMENT: pp} | ({} if vp_size is None else {VP_STAGES_PER_RANK: vp_size})
    is_assigned = any(reader.get_value(name) for name in ASSIGNMENT_NAMES)
    has_same_stages = vp_size is None and (input_pp == pp or (input_pp is None and is_assigned))
    arguments = remove_overridden_arguments(sources.arguments, updates) | updates
    reader = ArgumentReader(arguments, sources.format_name)
    if has_same_stages and (is_assigned or not sources.model):
        return read_partition(reader, len(model.layers))
    if not any(map(reader.is_set, STAGE_LIST_ARGUMENTS)):  # a list is valid for one stage count
        with suppress(KVPipeError):
            return read_partition(reader, len(model.layers))
    if is_assigned:
        note = "The given layer assignment does not fit these stages and is not used."
        sources.notes.append(note)
    return _build_nearly_even_partition(model, pp, 1 if vp_size is None else vp_size, sources.notes)


def _build_nearly_even_partition(
    model: ModelShape, pp: int, vp_size: int, notes: list[str]
) -> Partition:
    layer_count, stage_count = len(model.layers), pp * vp_size
    partition = Partition.from_nearly_even_split(layer_count, pp, vp_size)
    if stage_count > layer_count:
        raise KVPipeError(
            f"{stage_count} stages (PP {pp} x {vp_size}) are more than the model's {layer_count} "
            "layers. Use fewer stages, or give a --pipeline-model-parallel-layout."
        )
    if layer_count % stage_count:
        notes.append(
            f"{layer_count} layers do not divide over {stage_count} stages, so the baseline is the "
            "nearest split, with the lighter stages last. Megatron needs a layout to run it."
        )
    return partition
