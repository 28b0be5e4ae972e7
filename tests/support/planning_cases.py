"""Small random jobs, and every plan for them, to check the search against."""

import random
from dataclasses import replace
from fractions import Fraction
from itertools import combinations, combinations_with_replacement, pairwise

from kvpipe_megatron.planning.cost.cost_model import CostModel
from kvpipe_megatron.planning.hardware import Hardware
from kvpipe_megatron.planning.job import Job, Workload
from kvpipe_megatron.planning.model import Attention, Experts, Layer, Mamba, Mlp, ModelShape
from kvpipe_megatron.planning.options import PlanOptions
from kvpipe_megatron.planning.partition import Partition
from kvpipe_megatron.planning.presets import PRESETS
from kvpipe_megatron.planning.schedules.simulator import simulate_step
from kvpipe_megatron.planning.search.space import Candidate
from kvpipe_megatron.planning.sharing import find_unshareable_layers


def build_job(model, pp, seq_length=8192, virtual_stages=1, **workload):
    model = PRESETS[model] if isinstance(model, str) else model
    return Job(
        model=model,
        workload=Workload(seq_length=seq_length, **workload),
        partition=Partition.from_nearly_even_split(len(model.layers), pp, virtual_stages),
    )


def build_model_with_depth(preset, layers):
    return replace(PRESETS[preset], layers=PRESETS[preset].layers[:1] * layers)


def build_random_model(rng: random.Random, count):
    def sample_attention():
        return Attention(
            heads=8, kv_heads=rng.choice([1, 2, 8, 8]), head_size=32, window=rng.choice([None, 64])
        )

    dense = Mlp(ffn=rng.choice([128, 512, 1024]), gated=rng.random() < 0.5)
    default = Layer(mixer=sample_attention(), mlp=dense)
    others = [
        Layer(mixer=default.mixer, mlp=Experts(count=4, top_k=2, ffn=512, gated=True)),
        Layer(mixer=Mamba(inner=512, state=16, heads=8), mlp=None),
        Layer(mixer=None, mlp=dense),
    ]
    style = rng.choice(["dense", "dense", "hybrid", "two kinds"])
    layers = [default] * count
    if style == "hybrid":
        layers = [rng.choice([default, default, *others]) for _ in range(count)]
    elif style == "two kinds":
        change = rng.randrange(count)
        layers[change:] = [Layer(mixer=sample_attention(), mlp=dense)] * (count - change)
    vocab = rng.choice([128, 512, 1024, 2048, 4096, 8192])
    return ModelShape(name="random", hidden=256, vocab=vocab, layers=tuple(layers))


def build_random_case(rng: random.Random, repartition):
    pp, virtual_stages = rng.choice(
        [(1, 1), (2, 1), (3, 1), (3, 1), (4, 1), (4, 1), (2, 2), (2, 2)]
    )
    if repartition == "off":
        pp, virtual_stages = rng.choice([(pp, virtual_stages), (5, 1), (3, 2), (2, 3)])
    count = rng.randint(*{"off": (6, 12), "layers": (4, 8), "halves": (3, 5)}[repartition])
    microbatches = (
        pp * rng.choice([1, 2, 6]) if virtual_stages > 1 else rng.choice([1, 2, 4, 8, 24])
    )
    job = build_job(
        build_random_model(rng, count),
        pp,
        rng.choice([128, 1024]),
        virtual_stages,
        microbatches=microbatches,
        recompute=rng.choice(["none", "none", "selective", "uniform", "block"]),
    )
    options = PlanOptions(
        repartition=repartition,
        max_shared=rng.randint(0, 4),
        min_depth=rng.choice([0, 0.3, 0.5]),
        min_gain=rng.choice([0, 0.0025, 0.02]),
        hardware=rng.choice([None, None, Hardware(tflops=100, link=rng.choice([50, 500]))]),
    )
    return job, options


def enumerate_cuts(job, repartition):
    if repartition == "off":
        return [job.partition.cuts]
    last = 2 * len(job.model.layers)
    positions = range(0, last + 1, 2 if repartition == "layers" else 1)
    inner = combinations_with_replacement(positions, len(job.partition.sublayer_counts) - 1)
    has_experts = any(isinstance(layer.mlp, Experts) for layer in job.model.layers)
    return [
        (0, *cuts, last)
        for cuts in inner
        if not has_experts
        or not any(start % 2 == 0 and end == start + 1 for start, end in pairwise((0, *cuts, last)))
    ]


def find_allowed_layers(job, options):
    count, unshareable = len(job.model.layers), find_unshareable_layers(job.model)
    return [
        n for n in range(1, count + 1) if n / count > options.min_depth and n not in unshareable
    ]


def enumerate_plans(job, options):
    if options.layers is None:
        allowed, budget = (
            find_allowed_layers(job, options),
            options.get_sharing_budget(len(job.model.layers)),
        )
        sets = [chosen for size in range(budget + 1) for chosen in combinations(allowed, size)]
    else:
        sets = [options.layers]
    return [
        Candidate(cuts, shared)
        for cuts in enumerate_cuts(job, options.repartition)
        for shared in sets
    ]


def build_reference_objective(job, options):
    """Step time over the baseline's, plus min-gain for each shared layer."""
    costs, baseline_costs = CostModel(job, options), CostModel(job, options.with_1f1b_schedule)
    baseline = simulate_step(
        baseline_costs.schedule, baseline_costs.get_stage_times(job.partition.cuts, ())
    ).time

    def compute_objective(cuts, shared, offsets=()):
        time = simulate_step(costs.schedule, costs.get_stage_times(cuts, shared, offsets)).time
        return Fraction(time, baseline) + Fraction(str(options.min_gain)) * len(shared)

    return compute_objective


def get_layer_counts(plan):
    return [(end - start) // 2 for start, end in pairwise(plan.partition.cuts)]
