"""`kvpipe eval`."""

import json
from pathlib import Path
from typing import Any

import click

from kvpipe_megatron.cli.convert import TEXT_FILE, TOKEN_COUNT, add_model_options
from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.planning.options import format_layers

DEFAULT_SEQ_LENGTH = 2048


@click.command("eval")
@click.argument("hf_dir")
@click.option("--text", type=TEXT_FILE, help="Report perplexity on this UTF-8 text.")
@click.option(
    "--seq-length",
    type=TOKEN_COUNT,
    help=f"Tokens in each window of the text.  [default: {DEFAULT_SEQ_LENGTH}]",
)
@click.option(
    "--max-tokens",
    type=click.IntRange(8, 2**24),
    default=2**20,
    show_default=True,
    help="The maximum number of tokens to read from the text.",
)
@click.option(
    "--passkey",
    type=TOKEN_COUNT,
    multiple=True,
    metavar="LENGTH",
    help="Report passkey retrieval in prompts of this many tokens. May be repeated.",
)
@click.option(
    "--trials",
    type=click.IntRange(1, 1000),
    default=10,
    show_default=True,
    help="Passkeys per length, inserted at evenly spaced depths.",
)
@add_model_options
def evaluate_model(
    hf_dir: str,
    text: Path | None,
    seq_length: int | None,
    max_tokens: int,
    passkey: tuple[int, ...],
    trials: int,
    device: str | None,
    dtype: str | None,
    as_json: bool,
) -> None:
    """Measure perplexity and passkey retrieval.

    HF_DIR is the directory or Hub name of a Llama, Mistral, Qwen2 or Qwen3 model, shared or not.

    \b
      kvpipe eval converted --text held-out.txt
      kvpipe eval converted --passkey 1024 --passkey 4096
    """
    if text is None and not passkey:
        raise KVPipeError("There is nothing to measure. Pass --text FILE or --passkey LENGTH.")
    from kvpipe_megatron.evaluation import metrics, windows
    from kvpipe_megatron.evaluation.progress import track_progress
    from kvpipe_megatron.hf_config import get_shared_layers
    from kvpipe_megatron.model_io import loading

    content = windows.open_text(text) if text else ""
    torch_device = loading.select_device(device)
    directory, config = loading.find_model(hf_dir)
    tokenizer = windows.WindowTokenizer(loading.load_tokenizer(directory), config)
    seq_length = tokenizer.resolve_length("--seq-length", seq_length, DEFAULT_SEQ_LENGTH)
    tokens = tokenizer.read_tokens(content, str(text), max_tokens + 1)  # one more shows truncation
    rows = tokenizer.split_tokens(tokens[:max_tokens], str(text), seq_length) if text else []
    lengths = [tokenizer.resolve_length("--passkey", length, length) for length in passkey]
    trials_by_length = {n: metrics.build_passkey_trials(tokenizer, n, trials) for n in lengths}
    results: dict[str, Any] = {"shared_layers": get_shared_layers(config), "passkey": []}
    with loading.report_out_of_memory(torch_device):
        model = loading.load_model(directory, config, torch_device, dtype)
        if rows:
            loss = metrics.compute_log_loss(model, rows)
            results |= {
                "perplexity": metrics.compute_perplexity(loss),
                "log_loss": loss,
                "predicted_tokens": sum(len(row) - 1 for row in rows),
                "seq_length": len(rows[0]),
                "text_truncated": len(tokens) > max_tokens,
            }
        for length, passkey_trials in trials_by_length.items():
            progress = track_progress(passkey_trials, f"Passkeys at {length} tokens")
            missed = [t.depth for t in progress if not metrics.is_passkey_retrieved(model, t)]
            accuracy = (trials - len(missed)) / trials
            results["passkey"].append(
                {"length": length, "trials": trials, "accuracy": accuracy, "missed_depths": missed}
            )
    click.echo(json.dumps(results) if as_json else _format_results(results))


def _format_results(results: dict[str, Any]) -> str:
    lines = [f"Shared layers: {format_layers(results['shared_layers'])}"]
    if "perplexity" in results:
        lines.append(
            f"Perplexity: {results['perplexity']:.2f} ({results['predicted_tokens']:,} predicted "
            f"tokens, in windows of {results['seq_length']:,})"
        )
    if results.get("text_truncated"):
        lines.append("The text continues past --max-tokens, and the remainder is ignored.")
    for passkey in results["passkey"]:
        hit_count = passkey["trials"] - len(passkey["missed_depths"])
        lines.append(
            f"Passkey accuracy at {passkey['length']:,} tokens: {passkey['accuracy']:.0%} "
            f"({hit_count} of {passkey['trials']})"
        )
    return "\n".join(lines)
