"""Memory per device: weights, gradients, Adam's state, and the activations in flight.

The parameters `stage`, `start`, `end`, `cuts`, `offsets` and `shared` are those of the cost model.
"""

from collections.abc import Collection, Sequence
from functools import lru_cache
from itertools import pairwise
from operator import mul
from typing import NamedTuple

from kvpipe_megatron.planning.cost.cost_model import (
    CostModel,
    select_attention_layers,
)
from kvpipe_megatron.planning.cost.flops import BlockCost, get_head_width
from kvpipe_megatron.planning.cost.sublayer_costs import get_attention_sublayer
from kvpipe_megatron.planning.cost.timing_tables import compute_prefix_sums
from kvpipe_megatron.planning.hardware import GIB
from kvpipe_megatron.planning.partition import (
    StageBoundary,
    build_boundaries,
    get_attention_layers,
    get_touched_sublayers,
)
from kvpipe_megatron.planning.schedules.schedule import find_in_flight_peaks

USABLE_FRACTION = 0.95  # the rest is for the driver, communication buffers and fragmentation


def get_usable_bytes(device_gib: float) -> int:
    return int(device_gib * GIB * USABLE_FRACTION)


class StageMemory(NamedTuple):
    state: int  # weights, gradients and optimizer state
    saved: int  # activations saved for backward, per unit of the schedule's `chunk_sizes`
    transient: int  # allocated only while an action runs

    def get_weighted_sum(self, multipliers: "StageMemory") -> int:
        return sum(map(mul, self, multipliers))


class RankMemory(NamedTuple):
    state: int
    activations: int

    @property
    def total(self) -> int:
        return self.state + self.activations


class MemoryModel:
    def __init__(self, costs: CostModel) -> None:
        self.costs, self.job, self._schedule = costs, costs.job, costs.schedule
        self._state = compute_prefix_sums(map(self._get_state_bytes, costs.sublayers))
        saved = list(map(self._get_saved_bytes, costs.sublayers))
        self._kv_state = {n: self._get_state_bytes(kv) for n, kv in costs.kv_projections.items()}
        self._kv_saved = {n: self._get_saved_bytes(kv) for n, kv in costs.kv_projections.items()}
        if profile := costs.profile:
            # The profiled device did not split the hidden states as sequence parallelism does.
            excess = costs.get_channel_bytes() * self.job.model.hidden - costs.get_hidden_bytes()
            parts = [profile.attention, profile.mlp] * len(self._kv_saved)
            saved = [max(0, part.kept_bytes - 2 * excess) for part in parts]
            kv_bytes = profile.attention.kept_bytes - profile.shared_attention.kept_bytes
            self._kv_saved = dict.fromkeys(self._kv_saved, max(0, kv_bytes))
        self._saved = compute_prefix_sums(saved)
        self._embedding_weights = self.job.model.hidden * self.job.padded_vocab_size
        self._embedding_state = self._get_state_bytes(BlockCost(weights=self._embedding_weights))
        self.peaks = find_in_flight_peaks(self._schedule)
        self._max_in_flight = [
            max(peak[vp_stage] for peak in peaks)
            for vp_stage in range(self.job.partition.virtual_stages)
            for peaks in self.peaks
        ]

    def get_rank_memory(
        self, cuts: Sequence[int], shared: Sequence[int], offsets: Sequence[int] = ()
    ) -> list[RankMemory]:
        """Return each rank's peak memory."""
        shared_set, spans = set(shared), pairwise(build_boundaries(cuts, offsets))
        return self.sum_by_rank(
            [self.get_sliced_memory(stage, *span, shared_set) for stage, span in enumerate(spans)]
        )

    def get_peak_bytes(
        self, cuts: Sequence[int], shared: Sequence[int], offsets: Sequence[int] = ()
    ) -> int:
        return max(rank.total for rank in self.get_rank_memory(cuts, shared, offsets))

    def sum_by_rank(self, stages: list[StageMemory]) -> list[RankMemory]:
        """Return each rank's peak memory, given that of all `stages`."""
        pp, ranks = self.job.partition.pp, []
        for rank, peaks in enumerate(self.peaks):
            state, saved, transient = zip(*stages[rank::pp], strict=True)
            in_flight = max([sum(map(mul, peak, saved)) for peak in peaks])
            ranks.append(RankMemory(sum(state), in_flight + max(transient)))
        return ranks

    def get_peak_multipliers(self, stages: list[StageMemory]) -> list[StageMemory]:
        """Return how often each field of each of `stages` counts in the fullest rank's peak."""
        pp, totals = self.job.partition.pp, [rank.total for rank in self.sum_by_rank(stages)]
        rank = totals.index(max(totals))
        multipliers = [StageMemory(0, 0, 0)] * len(stages)
        multipliers[rank::pp] = self._get_multipliers(rank, stages[rank::pp])
        return multipliers

    def get_stage_lower_bound(self, stage: int, start: int, end: int, shared: Sequence[int]) -> int:
        """Return a lower bound on the memory of the rank that holds `stage`."""
        state, saved, transient = self.get_stage_memory(stage, start, end, shared)
        return state + transient + saved * self._max_in_flight[stage]

    def _get_multipliers(self, rank: int, stages: list[StageMemory]) -> list[StageMemory]:
        _, saved, transients = zip(*stages, strict=True)
        peak = max(self.peaks[rank], key=lambda counts: (sum(map(mul, counts, saved)), counts))
        largest = transients.index(max(transients))
        return [StageMemory(1, count, int(i == largest)) for i, count in enumerate(peak)]

    def get_sliced_memory(
        self, stage: int, start: StageBoundary, stop: StageBoundary, shared: Collection[int]
    ) -> StageMemory:
        """Return the memory of `stage` from `start` to `stop`, on one device."""
        costs, (first, end) = self.costs, get_touched_sublayers(start, stop)
        # Both sides of a boundary save the transferred tensor until the backward pass.
        saved = sum(costs.get_payload_bytes(start, shared) + costs.get_payload_bytes(stop, shared))
        absent_state = 0
        for sublayer, absent, width in costs.generate_absent_parts(start, stop):
            state = self._state[sublayer + 1] - self._state[sublayer]
            # Each slice saves a whole input and norm output.
            inner = self._saved[sublayer + 1] - self._saved[sublayer] - 2 * costs.get_hidden_bytes()
            for layer in get_attention_layers(sublayer, sublayer + 1):
                state -= self._kv_state[layer] if layer in shared else 0
                is_absent = layer in shared or self._schedule.kv_cache_counts
                inner -= self._kv_saved[layer] if is_absent else 0
            absent_state += state * absent // width
            if sublayer >= costs.get_recompute_end(first, end):
                saved -= max(0, inner) * absent // width
        layers = select_attention_layers(first, end, shared)
        memory = self.get_stage_memory(stage, first, end, layers, saved)
        return StageMemory(memory.state - absent_state, memory.saved, memory.transient)

    def get_stage_memory(
        self, stage: int, start: int, end: int, shared: Sequence[int], extra_saved: int = 0
    ) -> StageMemory:
        """Return the memory of whole sublayers, with `extra_saved` more bytes per micro-batch."""
        costs, workload, cache_counts = (
            self.costs,
            self.job.workload,
            self._schedule.kv_cache_counts,
        )
        recompute_end = costs.get_recompute_end(start, end)
        state = self._state[end] - self._state[start] + self._get_embedding_and_head_state(stage)
        state -= sum(self._kv_state[layer] for layer in shared)
        saved = self._saved[end] - self._saved[recompute_end] + extra_saved
        # Cached K/V are counted with the cache.
        for layer in get_attention_layers(start, end) if cache_counts else shared:
            saved -= self._kv_saved[layer] if get_attention_sublayer(layer) >= recompute_end else 0
        transient = 0
        if recompute_end > start:
            size = 2 * (workload.recompute_layers if workload.recompute == "uniform" else 1)
            segments = range(start, recompute_end, size)
            saved += len(segments) * costs.get_hidden_bytes()
            transient = self._scale_to_chunk(
                max(self._saved[min(i + size, recompute_end)] - self._saved[i] for i in segments)
            )
        saved, transient = self._add_embedding_and_head(stage, end, saved, transient)
        saved = -(-saved // sum(self._schedule.chunk_sizes))
        if cache_counts:
            transient += self._get_kv_cache_bytes(start, end, shared, cache_counts[stage])
        if costs.profile and stage in (0, costs.last_stage):
            # The optimizer's temporaries, sized by the largest weight, follow the last action.
            optimizer_bytes = costs.profile.update.transient_bytes
            transient = max(transient, optimizer_bytes - saved * self._max_in_flight[stage])
        return StageMemory(state, saved, transient)

    def _get_embedding_and_head_state(self, stage: int) -> int:
        model = self.job.model
        state = self._embedding_state if stage == 0 else 0
        if stage != self.costs.last_stage:
            return state
        state += self._get_state_bytes(self.costs.mtp)
        if model.num_labels is not None:
            return state + self._get_state_bytes(BlockCost(weights=model.hidden * model.num_labels))
        # A tied head is the embedding itself on stage 0, and a copy of it on any other.
        # MTP layers need the embedding, which a tied head already is.
        count = (stage > 0) if model.tied_embeddings else 1 + (stage > 0 < model.mtp_layers)
        return state + count * self._embedding_state

    def _add_embedding_and_head(
        self, stage: int, end: int, saved: int, transient: int
    ) -> tuple[int, int]:
        """Return the layers' `saved` and `transient` bytes plus the embedding's and the head's."""
        costs, workload, profile = self.costs, self.job.workload, self.costs.profile
        if profile:
            attention, mlp = costs.sublayers[:2]
            parts = [(profile.attention, attention.weights), (profile.mlp, mlp.weights)]
            if end % 2:
                parts.reverse()
            if stage == costs.last_stage:
                parts.append((profile.head, self._embedding_weights))
                saved += profile.head.kept_bytes
            # A part's backward pass starts after the later parts have freed their activations.
            peak = 0
            for part, weight_count in parts:
                peak -= self._scale_to_chunk(part.kept_bytes)
                peak = max(peak, self._scale_to_chunk(part.transient_bytes, weight_count))
            transient += peak
            if stage == 0:
                embedding = profile.embedding
                gradient = self._scale_to_chunk(embedding.transient_bytes, self._embedding_weights)
                transient = max(transient, gradient - self._scale_to_chunk(saved))
                saved += embedding.kept_bytes
        elif stage == costs.last_stage:
            logits = costs.get_channel_bytes() * get_head_width(self.job) // workload.tp
            fp32_logits = logits * 4 // workload.value_bytes  # saved by the loss
            saved += (1 + self.job.model.mtp_layers) * fp32_logits + self._get_saved_bytes(
                costs.mtp
            )
            transient = max(transient, self._scale_to_chunk(logits))
        return saved, transient

    def _scale_to_chunk(self, byte_count: int, weight_count: int = 0) -> int:
        """Scale `byte_count` to the longest chunk, except for `weight_count` weight gradients."""
        workload, sizes = self.job.workload, self._schedule.chunk_sizes
        gradient = min(byte_count, weight_count * workload.value_bytes // workload.tp)
        return gradient + (byte_count - gradient) * max(sizes) // sum(sizes)

    def _get_kv_cache_bytes(self, start: int, end: int, shared: Sequence[int], count: int) -> int:
        """Return the bytes of the K/V of `count` whole sequences, and of one fp32 gradient."""
        layers = get_attention_layers(start, end)
        owners = [layer for layer in layers if layer == layers[0] or layer not in shared]
        byte_count = sum(self.costs.get_kv_bytes(get_attention_sublayer(n)) for n in owners)
        return byte_count * (count + 4 // self.job.workload.value_bytes)

    def _get_state_bytes(self, block: BlockCost) -> int:
        workload = self.job.workload
        replicas = workload.dp * workload.cp if workload.distributed_optimizer else 1
        unsharded = workload.value_bytes + 4  # the weight and its fp32 gradient
        sharded = 8 if workload.value_bytes == 4 else 12  # Adam's moments and any fp32 copy
        dense = block.weights * (unsharded + sharded / replicas)
        experts = block.expert_weights * (unsharded + sharded / max(1, replicas // workload.ep))
        return round((dense + experts / workload.ep) / workload.tp)

    def _get_saved_bytes(self, block: BlockCost) -> int:
        inner = self.costs.get_channel_bytes() * block.inner_values // self.job.workload.tp
        # Each residual branch also saves its norm's input and output.
        return inner + 2 * block.residuals * self.costs.get_hidden_bytes()


get_memory_model = lru_cache(maxsize=8)(MemoryModel)
