"""A launch, in the order in which megatron.training runs it: plan, config, model and training."""

import contextlib
import functools
import inspect
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from megatron.training.global_vars import get_args

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.hosts import plan_resolution
from kvpipe_megatron.hosts.argument_validator import ArgumentValidator
from kvpipe_megatron.hosts.hardware_detection import describe_hardware
from kvpipe_megatron.hosts.host import Host, validate_settings
from kvpipe_megatron.hosts.mcore import compat, gpt_model
from kvpipe_megatron.hosts.megatron_lm.arguments import wrap_parse_args
from kvpipe_megatron.hosts.megatron_lm.checkpointing import CheckpointHooks
from kvpipe_megatron.hosts.megatron_lm.ignored_arguments import correct_ignored_arguments
from kvpipe_megatron.hosts.megatron_lm.resume import select_checkpoint
from kvpipe_megatron.hosts.model_check import validate_built_model
from kvpipe_megatron.hosts.patch_registry import apply_patch
from kvpipe_megatron.hosts.patching import Function
from kvpipe_megatron.hosts.plan_log import format_plan_log
from kvpipe_megatron.hosts.rank_validation import validate_across_ranks
from kvpipe_megatron.hosts.startup import exit_on_error
from kvpipe_megatron.hosts.workarounds import bucket_padding
from kvpipe_megatron.planning.capabilities import UnsupportedFeatureError
from kvpipe_megatron.planning.cost.cost_model import compute_removed_flops_per_token
from kvpipe_megatron.report.startup_summary import format_skipped_summary, format_startup_summary
from kvpipe_megatron.runtime.config import KVPipeConfig


@dataclass
class LaunchHooks:
    """Holds the launch that was last validated. Megatron pickles `args`, so they cannot hold it."""

    host: Host
    checkpoint_hooks: CheckpointHooks = field(default_factory=CheckpointHooks)
    launch: plan_resolution.Launch | None = None
    kv_pipe_config: KVPipeConfig = field(default_factory=KVPipeConfig)
    # A file may be missing on one node only, so this is raised once all ranks can receive it.
    deferred_error: KVPipeError | None = None
    skip_reason: str | None = None  # why a launch with --kv-pipe has no plan
    notes: list[str] = field(default_factory=list)  # for the start-up summary

    def apply_patches(self) -> None:
        builder, training = compat.get_config_builder_module(), self.host.get_training_module()
        apply_patch("parse_args", functools.partial(wrap_parse_args, self.host))
        apply_patch("validate_args", self._wrap_validate_args)
        apply_patch("config_from_args", self._wrap_config_from_args, owner=builder)
        apply_patch("initialize_megatron", self._wrap_initialize)
        apply_patch("model_check", self._wrap_setup)
        apply_patch("flop_count", self._wrap_flop_count, owner=training)
        apply_patch("startup_summary", self._wrap_train, owner=training)
        self.checkpoint_hooks.apply_patches()

    def _wrap_validate_args(self, original: Function) -> Function:
        @exit_on_error()
        @functools.wraps(original)
        def validate_args_and_plan_launch(args: Namespace, *other_args: Any, **kwargs: Any) -> Any:
            vars(self).update(vars(LaunchHooks(self.host, self.checkpoint_hooks)))  # reset
            if not hasattr(args, "kv_pipe"):  # built by the script, or read from a checkpoint
                return original(args, *other_args, **kwargs)
            plan_resolution.validate_flags(args)
            validator = ArgumentValidator(
                lambda copied: original(copied, *other_args, **kwargs), args
            )
            with self._prefer_unsupported_feature_error(args):
                result = original(args, *other_args, **kwargs)
            self.notes += correct_ignored_arguments(args)
            self._plan_launch(args, validator)
            return result

        return validate_args_and_plan_launch

    def _plan_launch(self, args: Namespace, validator: ArgumentValidator) -> None:
        self.checkpoint_hooks.load_decision = None
        try:
            with self._prefer_unsupported_feature_error(args), self.host.enter_planning(args):
                checkpoint, self.checkpoint_hooks.load_decision = select_checkpoint(args)
                self.launch = plan_resolution.resolve_launch(args, checkpoint, self.host, validator)
        except plan_resolution.PlanningSkipped as skipped:
            self.skip_reason = str(skipped)
        except UnsupportedFeatureError:
            raise  # every rank has these arguments, and the host might not initialise with them
        except KVPipeError as error:
            self.deferred_error = error
        planned = self.launch.kv_pipe_config if self.launch else KVPipeConfig()
        requested = replace(planned, attention=args.kv_pipe_attention)
        self.kv_pipe_config = self.host.adapt_kv_pipe_config(requested, args)
        if self.kv_pipe_config.uses_fused_attention(args) and not args.reset_attention_mask:
            # The kernel is causal without a mask, and slower with one.
            args.create_attention_mask_in_dataloader = False

    @contextlib.contextmanager
    def _prefer_unsupported_feature_error(self, args: Namespace) -> Iterator[None]:
        """Report a request that no other change could make trainable before any other error."""
        try:
            yield
        except (UnsupportedFeatureError, plan_resolution.PlanningSkipped):
            raise
        except Exception:
            plan_resolution.validate_requested_capabilities(args, self.host)
            raise

    def _wrap_config_from_args(self, original: Function) -> Function:
        @exit_on_error()
        @functools.wraps(original)
        def build_config(*args: Any, **kwargs: Any) -> Any:
            config = original(*args, **kwargs)
            if self.kv_pipe_config != KVPipeConfig():
                gpt_model.attach_kv_pipe_config(config, self.kv_pipe_config, self.host)
            return config

        return build_config

    def _wrap_initialize(self, original: Function) -> Function:
        @exit_on_error()
        @functools.wraps(original)
        def initialize_megatron_and_log_plan(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            if plan_log := validate_across_ranks(self._validate_launch):
                print(plan_log, flush=True)
            if self.launch:
                bucket_padding.patch_bucket_padding()  # moving layers alone converts no model
            return result

        return initialize_megatron_and_log_plan

    def _validate_launch(self) -> tuple[str | None, str]:
        """Return this rank's log text, and the description that all ranks must have."""
        if self.deferred_error:
            raise self.deferred_error
        if self.launch is None:
            return None, "no plan"
        self._validate_late_settings()
        args = get_args()
        log = format_plan_log(self.launch, self.kv_pipe_config, args) if args.rank == 0 else None
        return log, self.kv_pipe_config.describe_plan(self.launch.plan.partition)

    def _validate_late_settings(self) -> None:
        """Megatron enables some features after validation, such as ModelOpt for its checkpoints."""
        validate_settings(self.host, get_args(), self.kv_pipe_config.required_capabilities)

    def _wrap_setup(self, original: Function) -> Function:
        @exit_on_error()
        @functools.wraps(original)
        def build_validated_model(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            if self.launch:
                validate_across_ranks(functools.partial(self._validate_model, result[0]))
                self.notes += validate_built_model(result[0], self.launch.plan)
                self.notes += describe_hardware(self.launch.detected_hardware)
            if get_args().skip_train:
                self._print_summary()
            return result

        return build_validated_model

    def _validate_model(self, model_chunks: Any) -> tuple[None, str]:
        if self.kv_pipe_config.changes_training:
            self._validate_late_settings()
            gpt_model.validate_converted_models(model_chunks)
        return None, "a converted model"

    def _wrap_train(self, original: Function) -> Function:
        @functools.wraps(original)
        def print_summary_and_train(*args: Any, **kwargs: Any) -> Any:
            self._print_summary()
            return original(*args, **kwargs)

        return print_summary_and_train

    def _print_summary(self) -> None:
        if torch.distributed.get_rank() != 0:
            return
        if self.launch:
            print(format_startup_summary(self.launch.plan, self.notes), flush=True)
        elif self.skip_reason:
            print(format_skipped_summary(self.skip_reason), flush=True)

    def _wrap_flop_count(self, original: Function) -> Function:
        signature = inspect.signature(original)

        @functools.wraps(original)
        def count_flops(*args: Any, **kwargs: Any) -> Any:
            flops = original(*args, **kwargs)
            if self.launch is None:
                return flops
            plan, arguments = self.launch.plan, signature.bind(*args, **kwargs).arguments
            token_count = arguments.get("total_real_tokens_in_batch")
            if token_count is None:
                token_count = arguments["batch_size"] * plan.job.workload.seq_length
            removed_flops = compute_removed_flops_per_token(plan.job.model, plan.sharing.layers)
            return flops - 3 * token_count * removed_flops  # a backward pass counts as two forward

        return count_flops
