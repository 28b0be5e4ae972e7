"""The flags to add to a launch line to run a plan."""

import shlex
from dataclasses import replace

from kvpipe_megatron.formats.argument_reader import format_flag
from kvpipe_megatron.formats.plan_options import OPTION_FIELDS
from kvpipe_megatron.planning.capabilities import SLICES, Capability
from kvpipe_megatron.planning.features.table import MEGATRON_LM, MINDSPEED_LLM
from kvpipe_megatron.planning.model import Layer
from kvpipe_megatron.planning.options import PlanOptions, format_layers, format_option_value
from kvpipe_megatron.planning.plan import Plan
from kvpipe_megatron.planning.planner import fits_in_memory, make_plan
from kvpipe_megatron.planning.restrictions import (
    find_plan_blockers,
    get_required_capabilities,
    is_hybrid_model,
)
from kvpipe_megatron.planning.sharing import Sharing
from kvpipe_megatron.report import layout_flags
from kvpipe_megatron.report.text import join_lines, wrap_paragraph

_PLAN_PLACEHOLDER = "PLAN_FILE"


def format_launch_instructions(plan: Plan, plan_file: str | None = None) -> str:
    """Return how to launch `plan`, saved in `plan_file`. Lines of flags are never wrapped."""
    by_host = build_launch_flags(plan, plan_file)
    if not by_host and plan.sharing.layers and build_launch_flags(replace(plan, sharing=Sharing())):
        return wrap_paragraph(
            "No flags, as a launch would reject these shared layers. Add --layers none "
            "--repartition layers for a partition that Megatron runs by itself."
        )
    if not by_host:
        return "No flags: no host's flags can express these stages."
    if not any(by_host.values()):
        return "No flags are needed: this plan is what Megatron does by itself."
    plugin_flags = _build_plugin_flags(plan, plan_file)
    has_layer_flags = set(by_host.values()) != {shlex.join(plugin_flags)}
    lines = [f"Add to a {host} launch:\n  {flags}" for host, flags in by_host.items()]
    if not has_layer_flags and len(by_host) > 1:
        lines = [f"Add to the launch:\n  {shlex.join(plugin_flags)}"]
    if has_layer_flags:
        lines += ["These replace the launch's own flags for layers per stage and virtual stages."]
    if _PLAN_PLACEHOLDER in plugin_flags:
        lines += ["Save the plan with --out PLAN_FILE: flags alone might give other cuts."]
    elif not (plan.partition.has_whole_layers or plan_file or plan.options.hardware):
        lines += ["A launch counts its links' time, so its cuts may differ. Pin them with --out."]
    if plan.partition.has_slices:
        lines += ["Slices need --hidden-dropout 0. Megatron's default is 0.1."]
    if not plugin_flags:
        lines += ["Nothing is shared, so the host runs this by itself, without the plugin."]
    return join_lines(*lines)


def build_launch_flags(plan: Plan, plan_file: str | None = None) -> dict[str, str]:
    """Map each host that can run `plan`, saved in `plan_file`, to its shell-quoted flags.

    Layer flags appear only if the partition is not Megatron's even split, and replace any others.
    """
    plugin_flags, model = _build_plugin_flags(plan, plan_file), plan.job.model
    has_cuts = not plan.partition.has_whole_layers
    # The plugin applies a cut itself, starting from the job's own partition.
    partition = plan.job.partition if has_cuts else plan.partition
    is_default = partition == plan.job.partition and len(set(partition.sublayer_counts)) == 1
    has_noop_layers = Layer(mixer=None, mlp=None) in model.layers
    if (
        (plugin_flags and find_plan_blockers(plan))
        or any(layer.cross_attention for layer in model.layers)
        or (has_noop_layers and (has_cuts or not is_default))
    ):
        return {}
    by_host = {MEGATRON_LM: layout_flags.build_megatron_layer_flags(model, partition)}
    needs_megatron = has_cuts and get_required_capabilities(plan) & (SLICES | Capability.INTERLEAVE)
    if not needs_megatron and not is_hybrid_model(model):
        by_host[MINDSPEED_LLM] = layout_flags.build_mindspeed_layer_flags(partition)
    return {
        host: shlex.join(plugin_flags if is_default else layer_flags + plugin_flags)
        for host, layer_flags in by_host.items()
    }


def _build_plugin_flags(plan: Plan, plan_file: str | None) -> list[str]:
    """Return the --kv-pipe flags, or none if the host runs `plan` without the plugin."""
    if not plan.partition.has_whole_layers:
        option_flags = None if plan_file else _build_option_flags(plan)
        plan_flags = ["--kv-pipe-plan", plan_file or _PLAN_PLACEHOLDER]
        return ["--kv-pipe", *(plan_flags if option_flags is None else option_flags)]
    flags = ["--kv-pipe", "--kv-pipe-repartition", "off"]
    flags += ["--kv-pipe-layers", format_layers(plan.sharing.layers)]
    if plan.options.schedule == "seq1f1b":
        chunk_flags = ["--kv-pipe-seq-chunks", str(plan.options.seq_chunks)]
        return [*flags, "--kv-pipe-schedule", "seq1f1b", *chunk_flags]
    return flags if plan.sharing.layers else []


def _build_option_flags(plan: Plan) -> list[str] | None:
    """Return the options from which a launch finds `plan` again, or None if there are none."""
    options = plan.options
    if options.profile or not fits_in_memory(plan) or make_plan(plan.job, options) != plan:
        return None
    defaults = PlanOptions(strategy=options.strategy)
    flags = []
    for name, option in OPTION_FIELDS.items():
        value = getattr(options, option.name)
        default = "exact" if option.name == "strategy" else getattr(defaults, option.name)
        if value != default and (option.name != "seq_chunks" or options.schedule == "seq1f1b"):
            flags += [format_flag(name), format_option_value(value)]
    return flags
