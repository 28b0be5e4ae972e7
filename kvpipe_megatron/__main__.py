"""The launcher: runs an unmodified Megatron script with the --kv-pipe flags."""

import runpy
import sys
from pathlib import Path

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.hosts import bootstrap
from kvpipe_megatron.hosts.startup import exit_on_error

USAGE = "torchrun --nproc-per-node N -m kvpipe_megatron pretrain_gpt.py MEGATRON FLAGS --kv-pipe"


@exit_on_error()
def main() -> None:
    script = sys.argv[1] if len(sys.argv) > 1 else "--help"
    if script in ("-h", "--help"):
        print(f"Usage: {USAGE}\nFor planning and the other commands, run: kvpipe --help")
        return
    if not Path(script).is_file():
        raise KVPipeError(f"{script!r} is not a file. The script comes first: {USAGE}")
    # Emulate `python SCRIPT`, so that the script imports the Megatron in its directory.
    del sys.argv[0]
    sys.path.insert(0, str(Path(script).resolve().parent))
    bootstrap.install_launch_hooks()
    runpy.run_path(script, run_name="__main__")


if __name__ == "__main__":
    main()
