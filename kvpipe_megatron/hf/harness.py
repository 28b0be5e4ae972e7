"""Run the command line of lm-evaluation-harness with the shared models registered.

python -m kvpipe_megatron.hf.harness run --model hf --model_args pretrained=DIR --tasks ...
"""

import sys
from importlib.util import find_spec

if __name__ == "__main__":
    if find_spec("lm_eval") is None:
        hint = "Run: pip install 'kvpipe-megatron[harness]'"
        print(f"lm-evaluation-harness is not installed. {hint}", file=sys.stderr)
        sys.exit(2)
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
