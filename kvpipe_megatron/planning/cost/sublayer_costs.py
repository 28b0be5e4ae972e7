"""The FLOPs, time and boundary bytes of a stage of whole sublayers.

Throughout, `stage` is an index in model order, the stage holds the sublayers `range(start, end)`,
and `shared` lists shared layers. A time unit is one FLOP of one sequence, spread over a stage's
devices, or with a profile one nanosecond. Integer times keep plans equal on all machines.
"""

from collections.abc import Iterable, Sequence
from functools import cache, cached_property
from itertools import accumulate, pairwise
from operator import add, sub

from kvpipe_megatron.planning.cost import flops
from kvpipe_megatron.planning.cost.chunk_lengths import compute_chunk_lengths
from kvpipe_megatron.planning.cost.timing_tables import (
    ActionTimes,
    TimingTable,
    build_table_from_flops,
    build_table_from_profile,
    compute_prefix_sums,
)
from kvpipe_megatron.planning.job import Job
from kvpipe_megatron.planning.model import Attention
from kvpipe_megatron.planning.options import PlanOptions
from kvpipe_megatron.planning.schedules.schedule import Schedule, build_job_schedule
from kvpipe_megatron.planning.schedules.seq1f1b import build_job_seq1f1b_schedule

# Assumptions about one cut inside a block, in each direction, for hardware without a profile.
SLICE_TENSOR_ACCESSES = (
    10  # of hidden-state size: packing, one more matmul operand and residual add
)
FLOPS_PER_MEMORY_BYTE = 200  # an H100's sustained FLOP/s over its sustained memory bandwidth
SLICE_LAUNCH_SECONDS = 40e-6  # of the added kernels


def get_attention_sublayer(layer: int) -> int:
    return 2 * layer - 2


class SublayerCosts:
    def __init__(self, job: Job, options: PlanOptions | None = None) -> None:
        """Model `job` with the hardware, the profile and the schedule of `options`."""
        self.job, self.options = job, options or PlanOptions()
        self.hardware, self.profile = self.options.hardware, self.options.profile
        self.chunk_lengths = compute_chunk_lengths(job, self.options)
        model, seq_length = job.model, job.workload.seq_length
        self.sublayers, kv_costs = flops.compute_model_costs(model, seq_length)
        self.kv_projections = dict(enumerate(kv_costs, 1))
        self.mtp = flops.compute_mtp_cost(job, seq_length)
        self.last_stage = len(job.partition.sublayer_counts) - 1
        self._flops = compute_prefix_sums(cost.flops for cost in self.sublayers)
        self._weights = compute_prefix_sums(cost.weights for cost in self.sublayers)
        self._token_counts = self.chunk_lengths or (seq_length,)
        if self.profile:
            self.profile.validate_job(job)
        reduction_time = self._get_reduction_time()
        self._tables = [
            build_table_from_profile(job, self.profile, token_count, chunk_count, reduction_time)
            if self.profile
            else build_table_from_flops(
                job, token_count, reduction_time, self._get_slice_overhead(token_count, chunk_count)
            )
            for chunk_count, token_count in enumerate(accumulate(self._token_counts), 1)
        ]
        self.get_link_time = cache(self._compute_link_time)
        self.get_slice_times = cache(self._compute_slice_times)
        # By cut, the first attention layer after it, which reads any K/V that cross the cut.
        self.next_attention: list[int | None] = [None] * (len(self.sublayers) + 1)
        for cut in reversed(range(len(self.sublayers))):
            is_attention = cut % 2 == 0 and isinstance(model.layers[cut // 2].mixer, Attention)
            self.next_attention[cut] = (
                cut // 2 + 1 if is_attention else self.next_attention[cut + 1]
            )

    @cached_property
    def schedule(self) -> Schedule:
        if self.options.schedule == "seq1f1b":
            return build_job_seq1f1b_schedule(self.job, self.chunk_lengths)
        return build_job_schedule(self.job)

    @cached_property
    def time_unit_seconds(self) -> float | None:
        if self.profile:
            return 1e-9
        if self.hardware is None:
            return None
        workload = self.job.workload
        flops_per_second = workload.tp * workload.cp * self.hardware.flops_per_second
        return workload.micro_batch_size / flops_per_second

    def get_stage_flops(self, stage: int, start: int, end: int, shared: Iterable[int]) -> int:
        """Return the forward FLOPs per sequence of `stage`, over all of its devices."""
        total = self._flops[end] - self._flops[start]
        if stage == self.last_stage:
            total += flops.compute_head_flops(self.job) + self.mtp.flops
        return total - sum(self.kv_projections[layer].flops for layer in shared)

    def get_recompute_end(self, start: int, end: int) -> int:
        """Return the end of the prefix of `range(start, end)` that is recomputed."""
        workload = self.job.workload
        if workload.recompute == "block":
            block = 2 * workload.recompute_layers
            if workload.recompute_period is None:
                return min(end, start + block)
            # The layers of all periods are counted as one prefix of the same length.
            period = 2 * workload.recompute_period
            period_count, remainder = divmod(end - start, period)
            return start + period_count * min(block, period) + min(block, remainder)
        return end if workload.recompute == "uniform" else start

    def get_compute_time(
        self,
        stage: int,
        start: int,
        end: int,
        shared: Iterable[int] = (),
        table: TimingTable | None = None,
    ) -> tuple[int, int]:
        """Return the forward and backward time of a micro-batch, or of the tokens of `table`.

        With `stage=-1` the result has no embedding, head or fixed overhead.
        """
        forwards, backwards, kv_times, fixed_times = (table or self._tables[-1])[:4]
        recompute_end = self.get_recompute_end(start, end)
        forward, backward = fixed_times[stage]
        forward += forwards[end] - forwards[start]
        backward += backwards[end] - backwards[start] + forwards[recompute_end] - forwards[start]
        for layer in shared:
            kv_forward, kv_backward = kv_times[layer]
            forward -= kv_forward
            backward -= kv_backward + kv_forward * (get_attention_sublayer(layer) < recompute_end)
        return forward, backward

    def get_chunk_times(
        self,
        stage: int,
        start: int,
        end: int,
        shared: Sequence[int],
        receives_kv: bool = False,
        sends_kv: bool = False,
    ) -> tuple[int, ...]:
        """Return the flattened StageTime of each sequence chunk of `stage`."""
        link = self.get_link_time(stage, start, receives_kv and self.get_kv_bytes(start))
        times: list[int] = []
        last_forward = last_backward = 0
        for token_count, table in zip(self._token_counts, self._tables, strict=True):
            forward, backward = self.get_compute_time(stage, start, end, shared, table)
            forward += sends_kv * table.packing[0]
            backward += receives_kv * table.packing[1]
            chunk_link = link * token_count // self.job.workload.seq_length
            times += (forward - last_forward, backward - last_backward, chunk_link, 0)
            last_forward, last_backward = forward, backward
        if self.profile:
            model = self.job.model
            has_own_head = stage == self.last_stage and (stage > 0 or not model.tied_embeddings)
            weights = self._weights[end] - self._weights[start]
            weights += ((stage == 0) + has_own_head) * model.hidden * self.job.padded_vocab_size
            saving = sum(map(self.get_optimizer_saving, shared))
            times[-1] = self._get_optimizer_time(weights) - saving
        return tuple(times)

    def get_sublayer_times(self) -> list[int]:
        """Return each sublayer's forward plus backward time, without sharing or full recompute."""
        totals = list(map(add, *self._tables[-1][:2]))
        return list(map(sub, totals[1:], totals))

    def get_mean_slice_overhead(self) -> int:
        """Return the forward plus backward time that a cut inside a block adds to each side."""
        table = self._tables[-1]
        return sum(map(sum, table.slice_overhead)) // 2 + table.reduction

    def get_sharing_saving(self, layer: int, is_recomputed: bool) -> int:
        """Return the time per micro-batch that sharing `layer` saves."""
        forward, backward = self._tables[-1].kv[layer]
        return forward * (1 + is_recomputed) + backward

    def get_optimizer_saving(self, layer: int) -> int:
        """Return the optimizer-step time that sharing `layer` saves."""
        return self._get_optimizer_time(self.kv_projections[layer].weights)

    def get_hidden_bytes(self) -> int:
        """Return the bytes of one micro-batch's hidden states on one device."""
        workload = self.job.workload
        byte_count = self.get_channel_bytes() * self.job.model.hidden
        return byte_count // workload.tp if workload.sequence_parallel else byte_count

    def get_channel_bytes(self) -> int:
        """Return the bytes of one value per token of a micro-batch on one device."""
        workload = self.job.workload
        return workload.micro_batch_size * workload.value_bytes * workload.seq_length // workload.cp

    def get_kv_bytes(self, cut: int) -> int:
        """Return the bytes per transfer and device of the K/V that may cross `cut`."""
        layer = self.next_attention[cut]
        mixer = self.job.model.layers[layer - 1].mixer if layer else None
        if not isinstance(mixer, Attention):
            return 0
        head_count = max(1, mixer.kv_heads // self.job.workload.tp)
        return self.get_channel_bytes() * 2 * head_count * mixer.head_size

    def get_residual_bytes(self, cut: int) -> int:
        """Return the bytes per transfer and device at `cut`, without any payload."""
        layers = self.job.model.layers
        # Inside a decoder, the encoder's output is sent with the hidden states.
        in_decoder = 0 < cut < len(self.sublayers) and layers[(cut - 1) // 2].cross_attention
        return (2 if in_decoder else 1) * self.get_hidden_bytes()

    def _compute_link_time(self, stage: int, cut: int, payload_bytes: int) -> int:
        """Return the time of a transfer with `payload_bytes` across `cut` into `stage`."""
        if self.hardware is None or stage == 0:
            return 0
        workload, pp = self.job.workload, self.job.partition.pp
        # Megatron numbers devices with the pipeline outermost. The slowest pair of devices counts.
        stride = workload.tp * workload.cp * workload.dp
        low, high = sorted(((stage - 1) % pp, stage % pp))
        byte_count = self.get_residual_bytes(cut) + payload_bytes
        return self._get_transfer_time(byte_count, low * stride, (high + 1) * stride - 1)

    def split_by_chunk(self, time: int) -> list[int]:
        """Divide `time` over the sequence chunks in proportion to their lengths."""
        return [time * count // self.job.workload.seq_length for count in self._token_counts]

    def _compute_slice_times(
        self, sublayer: int, is_shared: bool, is_recomputed: bool
    ) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Return the chunk times of `sublayer` that slices divide, and that a sliced end adds."""
        layer = sublayer // 2 + 1
        divisible = []
        for table in self._tables:
            kv_forward, kv_backward = table.kv[layer] if is_shared else (0, 0)
            # Each slice runs the whole tensor-parallel reduction.
            forward = table.forward[sublayer + 1] - table.forward[sublayer] - table.reduction
            backward = table.backward[sublayer + 1] - table.backward[sublayer] - table.reduction
            divisible.append((forward - kv_forward, backward - kv_backward))
        weights = self.sublayers[sublayer].weights - is_shared * self.kv_projections[layer].weights
        overhead = [table.slice_overhead[sublayer % 2] for table in self._tables]
        return (
            _flatten_chunk_times(divisible, is_recomputed, self._get_optimizer_time(weights)),
            _flatten_chunk_times(overhead, False, 0),
        )

    def _get_slice_overhead(self, token_count: int, chunk_count: int) -> int:
        """Return the time that a cut inside a block adds on `hardware`, in each direction."""
        if self.hardware is None or (unit_seconds := self.time_unit_seconds) is None:
            return 0
        byte_count = SLICE_TENSOR_ACCESSES * self.get_hidden_bytes()
        byte_count = byte_count * token_count // self.job.workload.seq_length
        seconds = byte_count * FLOPS_PER_MEMORY_BYTE / self.hardware.flops_per_second
        return round((seconds + chunk_count * SLICE_LAUNCH_SECONDS) / unit_seconds)

    def _get_optimizer_time(self, weight_count: int) -> int:
        if self.profile is None:
            return 0
        workload, update = self.job.workload, self.profile.update
        shard_count = workload.tp * (workload.dp if workload.distributed_optimizer else 1)
        return update.ns * weight_count // (update.parameters * shard_count)

    def _get_transfer_time(self, byte_count: float, first_device: int, last_device: int) -> int:
        hardware, unit_seconds = self.hardware, self.time_unit_seconds
        if hardware is None or unit_seconds is None:
            return 0
        node_size = hardware.devices_per_node
        is_intra_node = first_device // node_size == last_device // node_size
        bandwidth = hardware.link if is_intra_node else hardware.inter_node or hardware.link
        # `bandwidth` is the sum of both directions.
        return round(byte_count / (bandwidth * 1e9 / 2) / unit_seconds) if bandwidth else 0

    def _get_reduction_time(self) -> int:
        """Return the time of a tensor-parallel ring all-reduce of the hidden states."""
        tp = self.job.workload.tp
        byte_count = 2 * (tp - 1) / tp * self.get_channel_bytes() * self.job.model.hidden
        return self._get_transfer_time(byte_count, 0, tp - 1)


def _flatten_chunk_times(
    cumulative: Iterable[ActionTimes], is_recomputed: bool, update: int
) -> tuple[int, ...]:
    """Turn the `cumulative` times at the chunks' ends into a flattened StageTime for each chunk."""
    times: list[int] = []
    for before, after in pairwise([(0, 0), *cumulative]):
        forward, backward = after[0] - before[0], after[1] - before[1]
        times += (forward, backward + is_recomputed * forward, 0, 0)
    return (*times[:-1], update)
