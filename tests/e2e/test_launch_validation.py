"""The bare flag trains with whatever a job allows, and a request that it rules out is rejected."""

import re

import pytest

from tests.support.forked_ranks import get_megatron_series
from tests.support.launches import MODEL, run_launch

MOVE = "--kv-pipe --kv-pipe-repartition layers"
UNSHARED = "--kv-pipe --kv-pipe-max-shared 0 --kv-pipe-min-move-gain 0"
# Sharing is ruled out by this setting alone, which the CPU can run.
TEST_MODE = "--test-mode"


def get_summary(result):
    return " ".join(result.log.rpartition(" KV-Pipe =")[2].split())


def assert_moved_with_equal_losses(moved, baseline):
    assert "layers per stage go from [4, 4] to" in get_summary(moved)
    assert "Architecture unchanged" in get_summary(moved)
    assert len(baseline.losses) == 4
    for iteration, loss_and_norm in baseline.losses.items():
        assert moved.losses[iteration] == pytest.approx(loss_and_norm, rel=1e-3)


def run_launches_from_same_weights(directory, flags, plan_flags, **options):
    """Return the planned run and Megatron's. A stage's initial weights depend on its layers."""
    run_launch(flags, "--exit-interval 1 --save", directory, **options)
    load = (flags, "--finetune --load", directory)
    return run_launch(*load, plan_flags, **options), run_launch(*load, **options)


def test_rejected_request_error_on_every_rank():
    flags = "--mtp-num-layers 1 --flash-decode --ckpt-format torch_dcp --sft"
    request = "--kv-pipe --kv-pipe-layers 8 --kv-pipe-repartition off"
    causes = re.findall(
        r"(?m)^(\w+) is .*rules out sharing K/V", run_launch(request, flags).error_message
    )
    # --sft rules out only Seq1F1B, which is not requested.
    assert set(causes) == {"mtp_num_layers", "flash_decode", "ckpt_format"}


def test_bare_flag_with_sharing_ruled_out():
    result = run_launch("--kv-pipe", TEST_MODE)
    assert len(result.losses) == 4
    assert "layers per stage go from [4, 4] to" in get_summary(result)
    assert "Architecture unchanged" in get_summary(result)
    assert "Limited by test_mode is True" in get_summary(result)


def test_bare_flag_leaves_modelopt_checkpoint_unchanged(tmp_path):
    run_launch("--exit-interval 2 --save", tmp_path)
    (tmp_path / "iter_0000002" / "modelopt_state").mkdir()
    result = run_launch("--kv-pipe --load", tmp_path)
    assert result.losses.keys() == {3, 4}
    assert "Changed nothing" in get_summary(result)
    assert "Limited by modelopt_enabled is True" in get_summary(result)


def unclassify_qk_layernorm():
    from kvpipe_megatron.hosts.mcore import config_fields

    config_fields._CLASSIFIED_NAMES -= {"qk_layernorm"}


def test_unclassified_field_allows_only_moves():
    result = run_launch("--kv-pipe --qk-layernorm", prepare=unclassify_qk_layernorm)
    assert len(result.losses) == 4
    assert re.search(r"go from \[4, 4\] to \[\d, \d\] Architecture unchanged", get_summary(result))
    assert "Limited by qk_layernorm is True" in get_summary(result)
    request = "--kv-pipe --qk-layernorm --kv-pipe-layers 8"
    assert (
        "qk_layernorm is True" in run_launch(request, prepare=unclassify_qk_layernorm).error_message
    )


def skip_userbuffers_initialization():
    """It needs Transformer Engine, and the local layers do not use its buffers."""
    from megatron.training import initialize

    initialize._initialize_tp_communicators = lambda *args, **kwargs: None


def test_move_trains_with_tp_comm_overlap():
    flags = "--tensor-model-parallel-size 2 --sequence-parallel --tp-comm-overlap --vocab-size 500"
    result = run_launch(MOVE, flags, world_size=4, prepare=skip_userbuffers_initialization)
    assert len(result.losses) == 4
    assert "layers per stage go from [4, 4] to" in get_summary(result)


def accept_mla_head_sizes():
    """MLA passes head sizes that only Transformer Engine's kernel takes. Here they are equal."""
    from megatron.core.transformer import multi_latent_attention
    from megatron.core.transformer.dot_product_attention import DotProductAttention

    initialize = DotProductAttention.__init__

    def initialize_without_head_sizes(self, *args, k_channels=None, v_channels=None, **kwargs):
        initialize(self, *args, **kwargs)

    DotProductAttention.__init__ = initialize_without_head_sizes
    multi_latent_attention.QuantizedTensor = ()  # None without Transformer Engine


def test_move_of_mla_model_matches_megatron_losses(tmp_path):
    if get_megatron_series() < (0, 19):
        pytest.skip("MLA needs Transformer Engine")
    flags = (
        "--multi-latent-attention --q-lora-rank 16 --kv-lora-rank 16 --rope-type rope "
        "--qk-head-dim 8 --qk-pos-emb-head-dim 4 --v-head-dim 12 --vocab-size 500"
    )
    model = MODEL.replace("--group-query-attention --num-query-groups 2", "")
    options = {"model": model, "prepare": accept_mla_head_sizes}
    assert_moved_with_equal_losses(
        *run_launches_from_same_weights(tmp_path, flags, MOVE, **options)
    )


def test_cut_with_neutral_sublayer_settings_matches_megatron_losses(tmp_path):
    if get_megatron_series() < (0, 19):
        pytest.skip("this Megatron lacks some of the flags")
    # Each of these acts on a sublayer that a cut replaces with the identity.
    flags = (
        "--recompute-granularity selective --recompute-modules mlp core_attn "
        "--mlp-chunks-for-training 2 --qk-l2-norm"
    )
    request = f"{UNSHARED} --kv-pipe-repartition halves"
    cut, baseline = run_launches_from_same_weights(tmp_path, flags, request)
    assert ".5" in get_summary(cut).partition("Architecture")[0]
    assert_moved_with_equal_losses(cut, baseline)


def test_slices_with_neutral_settings_match_megatron_losses(tmp_path):
    if get_megatron_series() < (0, 19):
        pytest.skip("this Megatron lacks some of the flags")
    # Each of these depends on a layer's number, on a weight's shape, or on the order of weights.
    flags = (
        "--mlp-chunks-for-training 2 --window-size 7,0 --window-attn-skip-freq 2 --no-rope-freq 4 "
        "--use-mup --mup-base-hidden-size 16 --use-distributed-optimizer --overlap-grad-reduce "
        "--overlap-param-gather --qk-layernorm --pipeline-model-parallel-size 4"
    )
    request = f"{UNSHARED} --kv-pipe-repartition slices"
    sliced, baseline = run_launches_from_same_weights(tmp_path, flags, request, world_size=4)
    assert "slices make" in get_summary(sliced)
    assert len(baseline.losses) == 4
    for iteration, loss_and_norm in baseline.losses.items():
        assert sliced.losses[iteration] == pytest.approx(loss_and_norm, rel=1e-3)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--kv-pipe-layers 8", "without --kv-pipe"),
        ("--kv-pipe --kv-pipe-layers 9", "layers are 1 to 8"),
        ("--kv-pipe --kv-pipe-strategy fastest", "Use one of exact"),
        ("--kv-pipe --kv-pipe-seq-chunks 2", "only Seq1F1B has chunks"),
        (
            "--kv-pipe --kv-pipe-schedule seq1f1b --context-parallel-size 2",
            "would cut the sequence",
        ),
        ("--kv-pipe --kv-pipe-schedule seq1f1b --kv-pipe-seq-chunks 17", "into 17 chunks"),
        ("--kv-pipe --kv-pipe-layers 8 --yaml-cfg model.yaml", "--yaml-cfg"),
        ("--kv-pipe --kv-pipe-repartition slices --hidden-dropout 0.1", "hidden_dropout is 0.1"),
        ("--kv-pipe-config absent.yaml", "absent.yaml"),
    ],
)
def test_invalid_flags_are_rejected(flags, message):
    assert message in run_launch(flags).error_message


def test_rope_scaling_factor_by_series():
    # Only large weights make attention sensitive to the low frequencies that are scaled.
    flags = "--kv-pipe --init-method-std 0.5 --use-rope-scaling --rope-scaling-factor"
    result = run_launch(flags, "32")
    if get_megatron_series() < (0, 20):
        assert "would ignore it" in get_summary(result)
    else:
        assert run_launch(flags, "1").losses != result.losses


def test_kv_pipe_key_in_yaml_cfg_is_rejected(tmp_path):
    (tmp_path / "model.yaml").write_text("kv_pipe: true\n")
    assert "--yaml-cfg" in run_launch("--yaml-cfg", tmp_path / "model.yaml").error_message
