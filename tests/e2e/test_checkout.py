"""The unmodified pretrain_gpt.py of MEGATRON_LM_DIR, started by torchrun as a user would."""

import functools
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.forked_ranks import CHECKOUT, get_megatron_series
from tests.support.launches import build_argv, get_tokenizer_flags, run_launch
from tests.support.real_text import DOCUMENTS, assert_resume_matches_training, run_command

PATCH = Path(__file__).parents[2] / "patches" / "megatron-lm.patch"
pytestmark = [
    pytest.mark.checkout,
    pytest.mark.skipif(not CHECKOUT, reason="MEGATRON_LM_DIR is not set"),
]


def run_torchrun(*command):
    local = "--nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    return run_command(
        build_argv(Path(sys.executable), "-m torch.distributed.run", local, *command)
    )


@pytest.fixture
def tree(tmp_path):
    """A copy, since the patch and the dataset helper's build both write to it."""
    copy = tmp_path / "Megatron LM"
    for directory in ("megatron", "tools"):
        shutil.copytree(CHECKOUT / directory, copy / directory)
    for script in CHECKOUT.glob("*.py"):
        shutil.copy(script, copy)
    return copy


def run_git_apply(tree, *flags):
    subprocess.run(["git", "apply", *flags, PATCH], cwd=tree, check=True)


def index_documents(tree, output_directory):
    """Return the prefix of the dataset that the checkout's own tool writes."""
    corpus = output_directory / "corpus.jsonl"
    corpus.write_text("".join(json.dumps({"text": text}) + "\n" for text in DOCUMENTS))
    tool = (Path(sys.executable), tree / "tools" / "preprocess_data.py")
    paths = ("--input", corpus, "--output-prefix", output_directory / "corpus")
    run_command(build_argv(*tool, *paths, get_tokenizer_flags(), "--append-eod --workers 1"))
    return output_directory / "corpus_text_document"


def test_launcher_matches_patch_on_real_text(tree, tmp_path):
    if get_megatron_series() < (0, 21) and not has_torch_jit_script():
        pytest.skip("this checkout cannot be imported by itself with this torch")
    job = (tree / "pretrain_gpt.py", "--data-path", index_documents(tree, tmp_path))
    by_launcher = assert_resume_matches_training(
        functools.partial(run_torchrun, "-m kvpipe_megatron", *job), tmp_path / "launcher"
    )
    run_git_apply(tree)
    by_patch = assert_resume_matches_training(
        functools.partial(run_torchrun, *job), tmp_path / "patch"
    )
    assert by_patch == by_launcher


def has_torch_jit_script():
    import torch

    return hasattr(torch.jit, "script")


def test_patch_apply_and_revert(tree):
    target = tree / "megatron" / "training" / "__init__.py"
    original = target.read_text()
    run_git_apply(tree)
    assert target.read_text().startswith(original)
    assert target.read_text().endswith("kvpipe_megatron.install()\n")
    run_git_apply(tree, "-R")
    assert target.read_text() == original


def test_shared_plan_trains_at_pp_8():
    sizes = "--num-layers 32 --pipeline-model-parallel-size 8 --global-batch-size 16"
    result = run_launch(
        sizes, "--kv-pipe --kv-pipe-layers 29-32 --kv-pipe-repartition off", world_size=8
    )
    assert result.losses[4][0] < result.losses[1][0]
    assert "reusing the K/V of layer 28" in result.log
    assert "validation loss" in result.log
