"""Run the commands in this process, and edit the files that they read."""

import json
from argparse import Namespace

import torch
from click.testing import CliRunner
from safetensors.torch import save_file

from kvpipe_megatron.cli.main import main
from tests.support.model_io_models import load_tensors


def run_kvpipe(*argv):
    result = CliRunner().invoke(main, list(map(str, argv)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def get_error(command, source, *options):
    """Return the message of a command that must fail and leave no output."""
    before = sorted(source.parent.iterdir())
    argv = [command, source, "--out", source.parent / "rejected", *options]
    result = CliRunner().invoke(main, list(map(str, argv)), catch_exceptions=False)
    assert result.exit_code == 2, result.output
    assert sorted(source.parent.iterdir()) == before
    return result.stderr


def read_json(path):
    return json.loads(path.read_text())


def edit_json(path, **changes):
    path.write_text(json.dumps({**read_json(path), **changes}))


def edit_weights(directory, changes):
    """A value of None deletes the tensor."""
    tensors = {name: t.clone() for name, t in load_tensors(directory).items()} | changes
    save_file({n: t for n, t in tensors.items() if t is not None}, directory / "model.safetensors")


def edit_arguments(checkpoint, **changes):
    path = checkpoint / "release/common.pt"
    common = torch.load(path, weights_only=False)
    common["checkpoint_version"] = changes.pop("checkpoint_version", common["checkpoint_version"])
    common["args"] = Namespace(**vars(common["args"]) | changes)
    torch.save(common, path)
