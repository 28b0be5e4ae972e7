"""Report how the transformers on the import path loads model directories.

python transformers_probe.py OUTPUT_JSON DIRECTORY...
"""

import json
import sys
from pathlib import Path

import torch
import transformers

TEXT = "In 2026,  they'll  pay 1234 café <turn>"
TOKENS = torch.arange(40)[None]


@torch.no_grad()
def probe_model(directory):
    model = transformers.AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32)
    stop_ids = torch.tensor(model.generation_config.eos_token_id).flatten().tolist()
    generated = model.generate(
        TOKENS, max_new_tokens=5, do_sample=False, sequence_bias={(stop_ids[-1],): 1e4}
    )
    return {
        "logits": model(TOKENS).logits.tolist(),
        "stop_ids": stop_ids,
        "generated": generated[0, TOKENS.shape[1] :].tolist(),
    }


def probe_tokenizer(directory):
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    return {"ids": tokenizer(TEXT).input_ids, "special_ids": sorted(tokenizer.all_special_ids)}


def collect_load_errors(directory):
    errors = []
    for loader in (transformers.AutoModelForCausalLM, transformers.LlamaForCausalLM):
        try:
            loader.from_pretrained(directory)
            errors.append(None)
        except (ValueError, RuntimeError) as error:
            errors.append(str(error))
    return {"errors": errors}


def main(output_path, *directories):
    results = {"version": transformers.__version__}
    for directory in map(Path, directories):
        is_shared = "shared_layers" in (directory / "config.json").read_text()
        probe = collect_load_errors if is_shared else probe_model
        results[directory.name] = probe(directory) | {"tokenizer": probe_tokenizer(directory)}
    Path(output_path).write_text(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
