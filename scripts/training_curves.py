"""Train a small model from scratch with nothing shared, with the plan, and with the last 25%.

    python scripts/training_curves.py TEXT_FILE --logs DIR --plot docs/images/loss-curves.png

Each run goes through `kvpipe train`. A run whose log is in DIR already is not repeated.
"""

import argparse
import hashlib
import json
import re
import statistics
import sys
from pathlib import Path

from common import print_table, run_kvpipe
from matplotlib.figure import Figure

SEEDS = (1, 2, 3)
PLANNED_PP, PLANNED_MICROBATCHES = 8, 64
COLORS = ("#555555", "#0072b2", "#d55e00")
# One token per byte. The LM head then costs about half a layer, as Llama-2-7B's does.
SETTINGS = {
    "kv_pipe": True,
    "num_layers": 16,
    "hidden_size": 48,
    "ffn_hidden_size": 128,
    "num_attention_heads": 2,
    "seq_length": 64,
    "max_position_embeddings": 64,
    "position_embedding_type": "rope",
    "normalization": "RMSNorm",
    "swiglu": True,
    "disable_bias_linear": True,
    "untie_embeddings_and_output_weights": True,
    "attention_dropout": 0.0,
    "hidden_dropout": 0.0,
    "micro_batch_size": 16,
    "global_batch_size": 16,
    "tokenizer_type": "NullTokenizer",
    "vocab_size": 257,
    "make_vocab_size_divisible_by": 8,
    "split": "998,2,0",
    "lr": 0.003,
    "min_lr": 0.0003,
    "lr_decay_style": "cosine",
    "lr_warmup_fraction": 0.05,
    "adam_beta2": 0.95,
    "log_interval": 50,
    "eval_interval": 50,
    "eval_iters": 20,
    "num_workers": 0,
}

Curve = dict[int, float]  # held-out loss by step


def get_shared_layer_variants(config: Path) -> dict[str, list[int]]:
    sizes = ("--pp", PLANNED_PP, "--microbatches", PLANNED_MICROBATCHES)
    planned = json.loads(run_kvpipe("plan", config, *sizes, "--json"))["shared_layers"]
    layers = SETTINGS["num_layers"]
    return {
        "nothing shared": [],
        f"the plan for PP {PLANNED_PP}": planned,
        "the last 25%": list(range(layers - layers // 4 + 1, layers + 1)),
    }


def measure_loss_curve(config: Path, text: Path, layers: list[int], seed: int) -> Curve:
    """Train in one process: the shared `layers` determine the model, and the partition does not."""
    sharing = ["--kv-pipe-layers", ",".join(map(str, layers))] if layers else ["--no-kv-pipe"]
    input_hash = hashlib.sha256(config.read_bytes() + text.read_bytes()).hexdigest()[:8]
    log = config.with_name(f"{input_hash}-shared-{'-'.join(map(str, layers)) or 0}-seed-{seed}.log")
    if not log.exists():
        print(f"training for {log}", file=sys.stderr, flush=True)
        # By default, only the runs that share would change the attention kernel.
        flags = ("--data-path", text, "--seed", seed, "--kv-pipe-attention", "stock", *sharing)
        log.write_text(run_kvpipe("train", config, *flags))
    matches = re.findall(r"loss at iteration (\d+) \| lm loss value: (\S+)", log.read_text())
    return {int(step): float(loss) for step, loss in matches}


def print_final_losses(curves: dict[str, list[Curve]]) -> None:
    final_losses = {name: [run[max(run)] for run in runs] for name, runs in curves.items()}
    unshared = next(iter(final_losses.values()))
    rows = []
    for name, losses in final_losses.items():
        cells = [f"{loss:.3f}" for loss in (*losses, statistics.mean(losses))]
        differences = [
            f"{loss - baseline:+.3f}" for loss, baseline in zip(losses, unshared, strict=True)
        ]
        rows.append([name, *cells, "" if losses is unshared else ", ".join(differences)])
    seeds = "|".join(f"seed {seed}" for seed in SEEDS)
    print_table(f"shared layers|{seeds}|mean|difference, by seed", rows)


def plot_curves(curves: dict[str, list[Curve]], path: Path) -> None:
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    losses, differences = figure.subplots(1, 2)
    unshared = next(iter(curves.values()))
    for (name, runs), color in zip(curves.items(), COLORS, strict=True):
        for run, baseline in zip(runs, unshared, strict=True):
            style = {"color": color, "linewidth": 1, "marker": "."}
            losses.plot(*zip(*run.items(), strict=True), label=name, **style)
            differences.plot(list(run), [run[step] - baseline[step] for step in run], **style)
    lines, names = losses.get_legend_handles_labels()
    losses.legend(lines[:: len(SEEDS)], names[:: len(SEEDS)], frameon=False)
    losses.set_title("Held-out loss, one line a seed", loc="left")
    differences.set_title("Difference from nothing shared, by seed", loc="left")
    for axes in (losses, differences):
        axes.set(xlabel="step", ylabel="nats per byte")
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=130)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path, help="UTF-8 text; its last 0.2%% is held out")
    parser.add_argument("--logs", type=Path, required=True, help="a directory for the runs' logs")
    parser.add_argument("--plot", type=Path, help="the image file for the curves")
    parser.add_argument("--steps", type=int, default=350)
    args = parser.parse_args()

    args.logs.mkdir(parents=True, exist_ok=True)
    config = args.logs / "training-curves.json"
    config.write_text(json.dumps({**SETTINGS, "train_iters": args.steps}))
    curves = {
        f"{name} (layers {', '.join(map(str, layers))})" if layers else name: [
            measure_loss_curve(config, args.text, layers, seed) for seed in SEEDS
        ]
        for name, layers in get_shared_layer_variants(config).items()
    }
    print_final_losses(curves)
    if args.plot:
        plot_curves(curves, args.plot)


if __name__ == "__main__":
    main()
