"""Print the serving tables in docs/benchmarks.md: an unshared model, and its last half shared.

The weights are random, which does not affect the timings. Runs of the two models alternate.
"""

import argparse
import statistics
import time
from collections.abc import Callable

import torch
from common import print_table
from transformers import AutoModelForCausalLM, DynamicCache, LlamaConfig

from kvpipe_megatron.hf import shared_config

SHAPES = {"multi-head": 1, "grouped-query": 4}  # query heads for each K/V head
HEAD_SIZE = 64


class InferenceBenchmark:
    def __init__(self, args: argparse.Namespace, group_size: int) -> None:
        self.args = args
        heads = args.hidden // HEAD_SIZE
        config = LlamaConfig(
            vocab_size=4096,
            hidden_size=args.hidden,
            intermediate_size=args.hidden * 11 // 4,
            num_hidden_layers=args.layers,
            num_attention_heads=heads,
            num_key_value_heads=heads // group_size,
            max_position_embeddings=max(args.lengths) + args.new_tokens,
            eos_token_id=None,
        )
        last_half = range(args.layers // 2 + 1, args.layers + 1)
        with torch.device(args.device):
            self.models = [
                AutoModelForCausalLM.from_config(model_config, dtype=args.dtype).eval()
                for model_config in (config, shared_config(config, last_half))
            ]
        for model in self.models:
            self.measure_generation(model, batch=1, length=64)  # warm-up

    def read_clock(self) -> float:
        if self.args.device != "cpu":
            torch.accelerator.synchronize()
        return time.process_time() if self.args.cpu_time else time.perf_counter()

    def measure_generation(
        self, model: torch.nn.Module, batch: int, length: int
    ) -> dict[str, float]:
        """Time one call of `model.generate` on `batch` prompts of `length` tokens."""
        timestamps: list[float] = []

        def record_timestamp(tokens: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            timestamps.append(self.read_clock())
            return scores

        prompt = torch.randint(4096, (batch, length), device=self.args.device)
        cache = DynamicCache(config=model.config)
        start = self.read_clock()
        model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            cache=cache,
            max_new_tokens=self.args.new_tokens,
            logits_processor=[record_timestamp],
            pad_token_id=0,
        )
        cache_tensors = [value for layer in cache.layers for value in vars(layer).values()]
        return {
            "cache": sum(t.untyped_storage().nbytes() for t in cache_tensors if torch.is_tensor(t))
            / 2**20,
            "first": timestamps[0] - start,
            "decoding": batch * (len(timestamps) - 1) / (timestamps[-1] - timestamps[0]),
            "overall": batch * len(timestamps) / (timestamps[-1] - start),
        }

    def compare_models(self, length: int) -> list[dict[str, float]]:
        """Return medians: unshared, shared at equal batch, and shared at equal cache size."""
        unshared, shared = self.models
        batch = self.args.batch
        cases = [(unshared, batch), (shared, batch), (shared, 2 * batch)]
        rounds = [
            [self.measure_generation(*case, length) for case in cases]
            for _ in range(self.args.repeats)
        ]
        return [
            {name: statistics.median(run[name] for run in runs) for name in runs[0]}
            for runs in zip(*rounds, strict=True)
        ]


def print_results(headings: str, results: dict, format_cells: Callable[..., list[str]]) -> None:
    rows = [
        [shape, f"{length:,}", *format_cells(*runs)] for (shape, length), runs in results.items()
    ]
    print_table(f"shape|context|{headings}", rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lengths", type=int, nargs="+", default=[1024, 2048, 4096, 8192])
    parser.add_argument("--layers", type=int, default=16)
    parser.add_argument("--hidden", type=int, default=256)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--new-tokens", type=int, default=32)
    parser.add_argument("--repeats", type=int, default=1, help="the median is printed")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine: one thread")
    args = parser.parse_args()
    if args.cpu_time:
        torch.set_num_threads(1)
    torch.manual_seed(0)
    print(f"{vars(args)}, {torch.get_num_threads()} threads, torch {torch.__version__}", flush=True)

    results = {}
    for shape, group_size in SHAPES.items():
        benchmark = InferenceBenchmark(args, group_size)
        results |= {(shape, length): benchmark.compare_models(length) for length in args.lengths}
    print_results(
        "cache MiB: stock, shared|first token, s: stock, shared|faster by",
        results,
        lambda unshared, shared, _: [
            f"{unshared['cache']:.1f}, {shared['cache']:.1f}",
            f"{unshared['first']:.2f}, {shared['first']:.2f}",
            f"{unshared['first'] / shared['first']:.2f}x",
        ],
    )
    print_results(
        "decoding: stock tokens/s|equal batch|equal memory|"
        "end to end: stock tokens/s|equal batch|equal memory",
        results,
        lambda unshared, *others: [
            cell
            for name in ("decoding", "overall")
            for cell in (
                f"{unshared[name]:.1f}",
                *(f"{other[name] / unshared[name]:.2f}x" for other in others),
            )
        ],
    )


if __name__ == "__main__":
    main()
