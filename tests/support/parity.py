"""Compares one step on megatron-core with the plain-torch reference."""

import pytest

from tests.support.forked_ranks import get_megatron_series, run_on_ranks

TOLERANCES = {"float32": 1e-5, "float16": 1e-2, "bfloat16": 8e-2}


def find_mismatches(case, **reference_options):
    skip_if_unsupported(case)
    return select_mismatches(
        case, run_on_ranks(case.world_size, _compare_case, case, reference_options)
    )


def skip_if_unsupported(case):
    features_by_first_series = {
        (0, 13): case.stage_layers or case.no_rope_layers,
        (0, 15): case.full_attention_every,
        (0, 16): case.output_gate or case.num_query_groups < case.tp,
    }
    for series, is_used in features_by_first_series.items():
        if is_used and get_megatron_series() < series:
            pytest.skip("this megatron-core lacks the feature")


def select_mismatches(case, results):
    """Return the errors above tolerance in `results`, every rank's `compare_with_reference`."""
    errors = [item for errors, _ in results for item in errors.items()]
    assert set(dict(errors)) == {"loss", *([] if case.forward_only else results[0][1])}
    return {name: error for name, error in errors if not error <= TOLERANCES[case.dtype]}


def _compare_case(case, reference_options):
    from tests.support import megatron_model

    megatron_model.initialize_parallel_state(case)
    models = megatron_model.build_models(case)
    return compare_with_reference(
        case, models, megatron_model.wrap_with_ddp(case, models), **reference_options
    )


def compare_with_reference(case, models, ddp_models, **reference_options):
    """Return this rank's errors, relative to each tensor's maximum, and all expected names."""
    from tests.support import megatron_model, reference_model

    megatron_model.run_step(case, ddp_models)  # must leave no state for the next step
    loss = megatron_model.run_step(case, ddp_models)
    expected_loss, expected = reference_model.compute_loss_and_gradients(case, **reference_options)
    errors = {"loss": abs(loss - expected_loss) / expected_loss}
    if not case.forward_only:
        megatron_model.gather_gradients(case, ddp_models)
        for name, parameter, gradient in megatron_model.pair_parameters(case, models, expected):
            largest = gradient.abs().max()
            # Without RoPE, a key's bias has no gradient in theory, and only rounding in practice.
            scale = largest.clamp(min=1e-4) if largest > 1e-12 else 1e-2
            error = ((parameter.main_grad - gradient).abs().max() / scale).nan_to_num(1).item()
            errors[name] = max(error, errors.get(name, 0))  # a rank can hold two slices of a weight
    fused = {"k", "v", "gate", "swish"}  # compared as rows of q and of up
    return errors, [name for name in expected if fused.isdisjoint(name.split("."))]


def find_mismatches_by_case(cases, prepare=None):
    """Run the dict `cases`, which have the same parallel sizes, on one set of ranks.

    Return the mismatches of those that have any. Each rank calls `prepare` first.
    """
    for case in cases.values():
        skip_if_unsupported(case)
    results = run_on_ranks(case.world_size, _compare_cases, list(cases.values()), prepare)
    mismatches = map(select_mismatches, cases.values(), zip(*results, strict=True))
    return {name: errors for name, errors in zip(cases, mismatches, strict=True) if errors}


def _compare_cases(cases, prepare):
    from tests.support import megatron_model

    if prepare:
        prepare()
    megatron_model.initialize_parallel_state(cases[0])
    results = []
    for case in cases:
        models = megatron_model.build_models(case)
        results.append(
            compare_with_reference(case, models, megatron_model.wrap_with_ddp(case, models))
        )
    return results
