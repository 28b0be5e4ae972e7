"""The time and memory of a model's parts on one device, as measured by `kvpipe profile`."""

from dataclasses import dataclass

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.planning.job import Job
from kvpipe_megatron.planning.limits import validate_int
from kvpipe_megatron.planning.model import Attention, Mlp

_MAX_MEASUREMENT = 2**50  # nanoseconds or bytes


@dataclass(frozen=True, kw_only=True)
class ProfiledSizes:
    """The sizes that a profile is valid for. The layer count and the pipeline may differ."""

    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    window: int | None
    output_gate: bool
    ffn: int
    gated: bool
    padded_vocab: int
    seq_length: int
    micro_batch_size: int
    tp: int
    value_bytes: int
    selective_recompute: bool


@dataclass(frozen=True, kw_only=True)
class PartProfile:
    """For one micro-batch on one device."""

    forward_ns: int
    backward_ns: int
    kept_bytes: int  # from its forward pass until its backward pass
    transient_bytes: int  # the peak of either pass, above `kept_bytes`

    def __post_init__(self) -> None:
        for name, size in vars(self).items():
            validate_int(name, size, minimum=0, maximum=_MAX_MEASUREMENT)


@dataclass(frozen=True, kw_only=True)
class OptimizerProfile:
    """The work once per step: zeroing and clipping gradients, and the optimizer."""

    ns: int
    parameters: int  # of the measured model
    transient_bytes: int

    def __post_init__(self) -> None:
        for name, size in vars(self).items():
            validate_int(name, size, minimum=int(name == "parameters"), maximum=_MAX_MEASUREMENT)


@dataclass(frozen=True, kw_only=True)
class Profile:
    device: str
    software: str  # with the attention kernel
    sizes: ProfiledSizes
    embedding: PartProfile
    attention: PartProfile
    shared_attention: PartProfile
    mlp: PartProfile
    head: PartProfile  # with the final norm and the loss
    packing: PartProfile  # of K/V that cross a boundary
    transfer: PartProfile  # a stage's own time for one transfer, without the link
    overhead: PartProfile  # of any pass: fetching the batch, and the schedule's own work
    update: OptimizerProfile
    # What one cut inside the block adds over both stages, packing included. None if the block
    # cannot be cut, or the profile has version 1: the planner then uses `packing`.
    attention_slice: PartProfile | None = None
    mlp_slice: PartProfile | None = None
    # The time that each sequence chunk after the first adds to one layer. None in version 1.
    sequence_chunk: PartProfile | None = None

    def __post_init__(self) -> None:
        for name in ("attention", "shared_attention", "mlp", "head"):
            validate_int(
                f"{name}.forward_ns", getattr(self, name).forward_ns, maximum=_MAX_MEASUREMENT
            )

    def __str__(self) -> str:
        return f"{self.device} ({self.software})"

    def validate_job(self, job: Job) -> None:
        """Raise unless `job` has the profiled sizes."""
        for name, expected in vars(get_profiled_sizes(job)).items():
            if (measured := getattr(self.sizes, name)) != expected:
                raise KVPipeError(
                    f"The profile was measured with {name.replace('_', '-')} {measured}, but this "
                    f"job has {expected}. Run `kvpipe profile` for this job, or plan from FLOPs "
                    "with the profile `none`."
                )


def get_profiled_sizes(job: Job) -> ProfiledSizes:
    """Return the sizes of `job` that a profile depends on, or raise if none can describe it."""
    model, workload = job.model, job.workload
    layer = model.layers[0]
    attention, mlp = layer.mixer, layer.mlp
    is_uniform = all(other == layer for other in model.layers) and not model.mtp_layers
    if not (is_uniform and isinstance(attention, Attention) and isinstance(mlp, Mlp)):
        raise KVPipeError(
            f"{model.name} has MoE, MLA, Mamba or MTP layers, or layers that differ, but a profile "
            "describes one kind of attention and one dense MLP. Plan without a profile."
        )
    if model.num_labels is not None:
        raise KVPipeError(
            f"{model.name} has no LM head, but a profile measures one. Plan without a profile."
        )
    if workload.cp > 1 or not attention.causal:
        raise KVPipeError(
            "The job has context parallelism or an encoder, but a profile times causal attention "
            "over whole sequences. Plan without a profile."
        )
    return ProfiledSizes(
        hidden=model.hidden,
        heads=attention.heads,
        kv_heads=attention.kv_heads,
        head_size=attention.head_size,
        window=attention.window,
        output_gate=attention.output_gate,
        ffn=mlp.ffn,
        gated=mlp.gated,
        padded_vocab=job.padded_vocab_size,
        seq_length=workload.seq_length,
        micro_batch_size=workload.micro_batch_size,
        tp=workload.tp,
        value_bytes=workload.value_bytes,
        selective_recompute=workload.recompute == "selective",
    )
