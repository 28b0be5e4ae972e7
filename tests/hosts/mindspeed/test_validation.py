"""What would be silently wrong on MindSpeed-LLM ends every rank before a model is built."""

import functools
import re
import sys

import pytest

from kvpipe_megatron.planning.features.table import MINDSPEED_LLM, RULES
from tests.support.launches import force_partition
from tests.support.mindspeed_runs import NEEDS_CHECKOUT, get_host_process, has_flag

pytestmark = NEEDS_CHECKOUT

FEATURES = {
    "share_kvstates": "--share-kvstates",
    "cla_share_factor": "--cla-share-factor 2",
    "schedules_method": "--schedules-method dualpipev",
    "recompute_in_bubble": "--recompute-in-bubble",
    "recompute_in_advance": "--recompute-in-advance",
    "optimize_send_recv_comm": "--optimize-send-recv-comm",
    "moe_fb_overlap": "--moe-fb-overlap",
    "tp_2d": "--tp-2d",
    "layerwise_disaggregated_training": "--layerwise-disaggregated-training",
    "swap_attention": "--swap-attention",
    "smart_swap": "--smart-swap",
    "swap_layer_input": "--swap-layer-input",
    "enable_mhc": "--enable-mhc",
    "full_attention_interval": "--full-attention-interval 4",
    "no_enable_linear_qkv": "--no-enable-linear-qkv",
    "n_hash_layers": "--n-hash-layers 1",
    "enable_dsa_indexer": "--enable-dsa-indexer",
    "use_sparse_flash_attn": "--use-sparse-flash-attn",
    "interleave_sliding_window": "--interleave-sliding-window 4",
    "use_kv_cache": "--use-kv-cache",
    "enable_hf2mg_convert": "--enable-hf2mg-convert",
    "enable_mg2hf_convert": "--enable-mg2hf-convert",
    "stage": "--stage sft",
    "lora_target_modules": "--lora-target-modules linear_qkv",
    "qat_scheme": "--qat-scheme w4a16-mxfp4",
    "use_ascend_mc2": "--use-ascend-mc2",
    "enable_high_availability": "--enable-high-availability",
    "enable_elastic_training": "--enable-elastic-training",
    "context_parallel_size": "--context-parallel-size 2 --reset-attention-mask",
    "context_parallel_kv_cache_policy": "--context-parallel-kv-cache-policy full",
    "position_embedding_type": "--position-embedding-type alibi",
    "ai_framework": "--ai-framework other",
}
SEQ1F1B_FEATURES = {
    "transformer_impl": "--transformer-impl transformer_engine",
    "attention_mask_type": "--attention-mask-type general",
    "tokenizer_padding_side": "--tokenizer-padding-side left",
    "reset_attention_mask": "--reset-attention-mask",
    "is_instruction_dataset": "--is-instruction-dataset",
    "loss_compute_mode": "--loss-compute-mode chunk",
    "moe_device_level_aux_loss_coeff": "--moe-device-level-aux-loss-coeff 0.1",
    "moe_comm_aux_loss_coeff": "--moe-comm-aux-loss-coeff 0.1",
    "use_global_aux_loss": "--use-global-aux-loss",
}
CUT_FEATURES = {
    "recompute_norm": "--recompute-norm",
    "scale_depth": "--scale-depth 1.4",
    "noop_layers": "--noop-layers 0",
    "first_k_dense_replace": "--first-k-dense-replace 1 --moe-layer-freq 1 --num-experts 4",
    "use_dist_ckpt": "--ckpt-format torch",
}
BRANCH_SPECIFIC = ("ai_framework", "qat_scheme", "swap_layer_input", "enable_mhc", "n_hash_layers")
SHARING = "--kv-pipe --kv-pipe-layers 8"
SEQ1F1B = "--kv-pipe --kv-pipe-max-shared 0 --kv-pipe-schedule seq1f1b"


@pytest.mark.parametrize("name", FEATURES)
def test_unsupported_feature_is_rejected(name):
    if name in BRANCH_SPECIFIC and not has_flag(FEATURES[name].split()[0]):
        pytest.skip("this branch lacks the feature")
    assert f"{name} is " in get_host_process().run_launch(SHARING, FEATURES[name]).error_message


def test_error_with_several_causes():
    names = ("cla_share_factor", "smart_swap", "use_kv_cache")
    error_message = get_host_process().run_launch(SHARING, *map(FEATURES.get, names)).error_message
    assert set(re.findall(r"^(\w+) is ", error_message, re.MULTILINE)) == set(names)


def test_bare_flag_with_unsupported_feature_trains_unchanged():
    flags = f"--train-iters 2 {FEATURES['cla_share_factor']}"
    result = get_host_process().run_launch("--kv-pipe", flags)
    assert result.losses == get_host_process().run_launch(flags).losses
    assert "cla_share_factor is 2" in result.log


@pytest.mark.parametrize("name", SEQ1F1B_FEATURES)
def test_seq1f1b_rejects_unsupported_feature(name):
    assert (
        f"{name} is "
        in get_host_process().run_launch(SEQ1F1B, SEQ1F1B_FEATURES[name]).error_message
    )


@pytest.mark.parametrize("name", CUT_FEATURES)
def test_cut_rejects_unsupported_feature(name):
    flags = "--kv-pipe --kv-pipe-repartition halves --ckpt-format torch_dist"
    prepare = functools.partial(force_partition, (9, 7))
    result = get_host_process().run_launch(flags, CUT_FEATURES[name], prepare=prepare)
    assert f"{name} is " in result.error_message


def remove_flag(flag):
    sys.argv.remove(flag)


def test_seq1f1b_requires_fused_kernel():
    result = get_host_process().run_launch(
        SEQ1F1B, prepare=functools.partial(remove_flag, "--use-flash-attn")
    )
    assert result.error_message.startswith("use_flash_attn is False")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (f"{SHARING} --multi-latent-attention", "multi_latent_attention is "),
        ("--kv-pipe-attention fused", "--use-flash-attn"),
        ("--kv-pipe-repartition halves", "cutting inside a layer"),
        (f"{SHARING} --spec mindspeed_llm.tasks.models.spec.gemma2_spec layer_spec", "spec"),
        (
            "--kv-pipe-max-shared 0 --kv-pipe-repartition layers --vocab-size 1020 --smart-swap",
            "smart_swap is ",
        ),
    ],
)
def test_invalid_request_is_rejected(flags, message):
    assert message in get_host_process().run_launch("--kv-pipe", flags).error_message


def test_shared_no_op_layer_is_rejected():
    padded = get_host_process("--num-layers 12 --noop-layers 0,5,6,9")
    assert (
        "Layer 7 cannot be shared"
        in padded.run_launch("--kv-pipe --kv-pipe-layers 7").error_message
    )


def clear_install_cache():
    from kvpipe_megatron.hosts.mindspeed import adaptor

    adaptor.register_post_adaptor_hook.cache_clear()


def test_install_after_adaptor_is_rejected():
    assert (
        "before importing"
        in get_host_process().run_launch("--kv-pipe", prepare=clear_install_cache).error_message
    )


def test_case_coverage_of_mindspeed_rules():
    names = {name for rule in RULES if rule.host == MINDSPEED_LLM for name in rule.names}
    without_flag = {"host", "compress_activation"}  # MindSpeed-LLM's parser has neither
    assert names - {*FEATURES, *SEQ1F1B_FEATURES, *CUT_FEATURES, "use_flash_attn"} <= without_flag
