"""Peak memory of `kvpipe train` and `kvpipe eval` against the size of the text.

    python scripts/benchmark_text_memory.py [--sizes 1 100] [--tokenizer NAME]

The figure is the peak resident set of the largest process (`ru_maxrss`). The model is tiny, so that
the text dominates. The exit status is 1 if a peak exceeds that of the first size by over 300 MiB.
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from common import KVPIPE, print_table

from kvpipe_megatron.tools.train.text_data import load_sample_text

MAX_GROWTH_MIB = 300
DEMO_CONFIG = Path(__file__).parent.parent / "configs" / "demo.yaml"
TRAIN_FLAGS = "--num-layers 2 --hidden-size 32 --ffn-hidden-size 64 --train-iters 2 --eval-iters 1"
# Runs in a child, because `ru_maxrss` of a process starts at the resident set of its parent.
SAVE_MODEL = """
import sys
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from kvpipe_megatron.tools.train.text_data import load_sample_text

tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
tokenizer.save_pretrained(sys.argv[3])
# The logits of a million tokens are slow on a CPU, so `eval` gets a smaller vocabulary.
tokenizer = tokenizer.train_new_from_iterator([load_sample_text()], 1024, show_progress=False)
sizes = dict(hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1)
LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **sizes)).save_pretrained(sys.argv[2])
tokenizer.save_pretrained(sys.argv[2])
"""


def write_text(path: Path, size_mib: int) -> None:
    """Write random lines of the sample text, and one emoji, which quadruples a Python string."""
    generator = random.Random(0)
    lines = load_sample_text().encode().splitlines(keepends=True)
    with path.open("wb") as file:
        line = "\N{SLIGHTLY SMILING FACE}\n".encode()
        while file.tell() + len(line) <= size_mib * 2**20:
            file.write(line)
            line = generator.choice(lines)


def measure_peak_mib(*arguments: object) -> int:
    """`wait4` reports the maximum over the command and the ranks that it waited for."""
    process = subprocess.Popen([KVPIPE, *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(f"kvpipe {arguments[0]} exited with {process.returncode}")
    return usage.ru_maxrss // 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[1, 100], help="text sizes in MiB")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M", help="name or path")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        model, text = Path(directory, "model"), Path(directory, "text.txt")
        tokenizer = Path(directory, "tokenizer")
        save_command = [sys.executable, "-c", SAVE_MODEL, args.tokenizer, model, tokenizer]
        subprocess.run(save_command, check=True)
        train = ["train", DEMO_CONFIG, *TRAIN_FLAGS.split(), "--data-path", text]
        tokenizer_flags = [
            "--tokenizer-type=HuggingFaceTokenizer",
            f"--tokenizer-model={tokenizer}",
        ]
        commands = {
            "train, PP 2": [*train, *tokenizer_flags],
            "train, PP 2, one token per byte": train,
            "eval": ["eval", model, "--text", text, "--seq-length", 256],
        }
        peaks: dict[str, list[int]] = {name: [] for name in commands}
        for size_mib in args.sizes:
            write_text(text, size_mib)
            for name, command in commands.items():
                peaks[name].append(measure_peak_mib(*command))
                print(f"{name} on {size_mib} MiB: {peaks[name][-1]} MiB", file=sys.stderr)
    growths = {name: max(values) - values[0] for name, values in peaks.items()}
    header = "|".join(["command", *(f"peak MiB at {size} MiB" for size in args.sizes), "growth"])
    print_table(header, ([name, *values, growths[name]] for name, values in peaks.items()))
    sys.exit(max(growths.values()) > MAX_GROWTH_MIB)


if __name__ == "__main__":
    main()
