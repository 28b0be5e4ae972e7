from argparse import ArgumentParser

from kvpipe_megatron.formats.argument_reader import normalize_argument_name
from kvpipe_megatron.inputs.megatron.argument_names import BOOLEAN_FLAGS
from kvpipe_megatron.inputs.megatron.launch_line import parse_launch_line
from tests.support.forked_ranks import run_on_ranks


def assert_flag_arities():
    from megatron.training.arguments import add_megatron_arguments

    actions = add_megatron_arguments(ArgumentParser(add_help=False))._actions
    assert len(actions) > 300
    for action in actions:
        for flag in action.option_strings:
            values = {0: [], None: ["a"], "?": ["a"]}.get(action.nargs, ["a", "b"])
            assert normalize_argument_name(flag) in parse_launch_line(["--bf16", flag, *values])
            if (
                normalize_argument_name(flag) != "lazy_mpu_init"
            ):  # it takes a value in some versions
                assert (normalize_argument_name(flag) in BOOLEAN_FLAGS) == (action.nargs == 0), flag


def test_arity_tables_match_megatron_parser():
    run_on_ranks(1, assert_flag_arities)
