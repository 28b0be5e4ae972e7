"""Adds KV-Pipe's flags and config file to Megatron's parser."""

import functools
import os
import re
import sys
from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.formats.plan_options import add_launch_arguments
from kvpipe_megatron.hosts.host import Host
from kvpipe_megatron.hosts.patching import Function, override_attributes
from kvpipe_megatron.hosts.startup import exit_on_error, get_early_flag, read_launch_config
from kvpipe_megatron.inputs.megatron.argument_classes import record_unclassified_defaults
from kvpipe_megatron.inputs.megatron.yaml_config import apply_config
from kvpipe_megatron.planning.features.table import find_unsupported_features
from kvpipe_megatron.report.startup_summary import format_skipped_summary

_KV_PIPE_SETTING = re.compile(r"[\s\ufeff\"']*((?:--)?kv[_-]pipe[\w-]*)(?:[\s\"']*:|=|$)")


def wrap_parse_args(host: Host, original: Function) -> Function:
    @exit_on_error()
    @functools.wraps(original)
    def parse_args(extra_args_provider: Any = None, *args: Any, **kwargs: Any) -> Any:
        def add_arguments(parser: ArgumentParser) -> ArgumentParser:
            parser = extra_args_provider(parser) if extra_args_provider else parser
            add_launch_arguments(parser)
            record_unclassified_defaults(parser)
            if get_early_flag("kv_pipe_config"):
                settings = host.select_pending_settings(read_launch_config())
                sys.argv[1:] = apply_config(settings, parser, sys.argv[1:])
            if path := get_early_flag("yaml_cfg"):
                _validate_yaml_cfg(Path(path))
            return parser

        with override_attributes(sys, argv=list(sys.argv)):
            return original(add_arguments, *args, **kwargs)

    return parse_args


def _validate_yaml_cfg(path: Path) -> None:
    # Searched, not parsed: only Megatron may reject a file that has no kv_pipe key.
    lines = path.read_text(errors="replace").splitlines() if path.is_file() else []
    argv = [token for token in sys.argv if token != "--kv-pipe"]
    if len(argv) < len(sys.argv) and os.environ.get("RANK", "0") == "0":
        (feature,) = find_unsupported_features({"yaml_cfg": str(path)}.get)
        print(format_skipped_summary(f"{feature}."), flush=True)
    if setting := next(filter(None, map(_KV_PIPE_SETTING.match, [*argv, *lines])), None):
        raise KVPipeError(
            f"{setting[1]} is given with --yaml-cfg, under which Megatron skips validate_args, "
            "where KV-Pipe plans. Give the arguments as flags, or in a --kv-pipe-config file."
        )
