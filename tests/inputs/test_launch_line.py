import json
import random
import re

import pytest

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.inputs.job_loader import JobOverrides, load_job
from kvpipe_megatron.inputs.megatron.launch_line import parse_launch_line

FLAGS = "--num-layers 8 --use-flash-attn --lr 1e-4 --data-path 0.5 a 0.5 lang=en --kv-pipe --bf16"
EXPECTED_ARGUMENTS = {
    "num_layers": "8",
    "use_flash_attn": True,
    "lr": "1e-4",
    "data_path": ["0.5", "a", "0.5", "lang=en"],
    "kv_pipe": True,
    "bf16": True,
}


@pytest.mark.parametrize(
    ("line", "world_size", "expected_ignored"),
    [
        ("torchrun --nnodes 2 --nproc-per-node=4 run.py {} > log 2>&1", 8, None),
        ("torchrun --nproc-per-node 4 -m package.train {} &", 4, None),
        ("python3 -u -m torch.distributed.run --nproc_per_node 4 run.py >log {}", 4, None),
        (
            "torchrun --nnodes 1:4 --nproc-per-node 4 run.py {}",
            None,
            "--nnodes 1:4 --nproc-per-node 4",
        ),
        ("HF_TOKEN=secret mpirun -np 8 python run.py {}", None, "HF_TOKEN=... mpirun -np 8"),
        ("deepspeed --num_gpus=8 run.py {}", None, "deepspeed --num_gpus=8"),
        ("cd /x; python run.py {} |& tee --append log", None, "cd /x; tee --append log"),
        ("source env && megatron pt {};", None, "megatron pt; source env"),
    ],
)
def test_launcher_tokens_give_world_size_or_note(line, world_size, expected_ignored):
    notes = []
    arguments = parse_launch_line([line.format(FLAGS)], notes)
    assert arguments.pop("world_size", None) == world_size
    assert arguments == EXPECTED_ARGUMENTS
    assert [note.partition("ignored: ")[2] for note in notes] == (
        [f"{expected_ignored}."] if expected_ignored else []
    )


@pytest.mark.parametrize(
    ("tokens", "message"),
    [
        ("--use-flash-attn job.yaml", "'job.yaml', which is neither a flag nor a value of --use"),
        ("--lr 1e-4 true", "'true', which is neither"),
        ("--lr=1e-4 2e-4", "'2e-4', which is neither"),
        ("--fork-flag 1 model.num_layers=4", "'model.num_layers=4'"),
        ("--data-path a +trainer=x", "'+trainer=x'"),
        ("--data-path a -c job.yaml", "'-c'"),
        ("--use-flash-attn $MOE", "$MOE, a shell variable"),
        ("--use-flash-attn # --num-experts 8", "comment"),
        ("--data-path a -num_experts 8", "has one dash"),
        ("&& python run.py --num-layers 4", "several commands"),
    ],
)
def test_stray_token_is_named_in_error(tokens, message):
    with pytest.raises(KVPipeError, match=re.escape(message)):
        parse_launch_line([f"run.py {FLAGS} {tokens}"])


def test_values_resembling_shell_or_hydra_syntax():
    line = (
        "--tensor-model-parallel-size 2 --fork-script reward.py --sequence_parallel true "
        "--wandb-exp-name model.lr=1 --tokenizer-special-tokens <s> <|eot|> --window-size -1 0 "
        "--kv-pipe-hardware tflops=200 --save <path>"
    )
    assert list(parse_launch_line(line.split()).values()) == [
        *("2", "reward.py", "true", "model.lr=1", ["<s>", "<|eot|>"], ["-1", "0"]),
        *("tflops=200", "<path>"),
    ]


def test_hydra_override_raises_at_any_position():
    generator = random.Random(0)
    flags = re.split(r" (?=--)", f"{FLAGS} --fork-flag --fork-option 3")
    for _ in range(200):
        override = generator.choice(["model.hidden_size=4", "seq_length=8", "++trainer=a", "-x"])
        groups = [*flags, override]
        generator.shuffle(groups)
        with pytest.raises(KVPipeError, match=re.escape(override)):
            parse_launch_line(f"torchrun run.py {' '.join(groups)}".split())


def test_load_job_notes_ignored_tokens():
    loaded = load_job("llama2-7b", ["mpirun -np 8 run.py --bf16"], JobOverrides(pp=2, seq_length=8))
    assert "ignored: mpirun -np 8." in loaded.notes[0]


@pytest.mark.parametrize(
    ("key", "value"),
    [("pipeline_model_parallel_layout", "Ettt|tL"), ("window_size", "7,0"), ("seq_length", "8")],
)
def test_flag_supplies_value_of_bridge_object_stub(tmp_path, key, value):
    model = {"num_layers": 4, "hidden_size": 8, "num_attention_heads": 1, "vocab_size": 8}
    model |= {"seq_length": 8, "pipeline_model_parallel_size": 2}
    stub_path, value_path = tmp_path / "run_config.yaml", tmp_path / "config.yaml"
    stub_path.write_text(json.dumps({"model": model | {key: {"_target_": "a.Class"}}}))
    value_path.write_text(json.dumps({"model": model | {key: value}}))
    flag = "--" + key.replace("_", "-")
    with pytest.raises(KVPipeError, match=f"Python object a.Class.*`-- {flag} VALUE`"):
        load_job(stub_path)
    assert load_job(stub_path, [flag, value]).job == load_job(value_path).job
