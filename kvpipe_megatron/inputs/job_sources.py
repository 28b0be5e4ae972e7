"""Read the inputs of a planning command: a preset, config files, a plan file and a launch line."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.formats.argument_reader import ArgumentReader, format_flag, format_suggestion
from kvpipe_megatron.formats.documents import read_document
from kvpipe_megatron.formats.plan_file import PLAN_FILE, read_plan
from kvpipe_megatron.inputs.huggingface.config import is_huggingface_config, read_huggingface_model
from kvpipe_megatron.inputs.megatron.bridge_settings import read_bridge_settings
from kvpipe_megatron.inputs.megatron.launch_line import parse_launch_line
from kvpipe_megatron.inputs.megatron.sectioned_yaml import read_sectioned_config
from kvpipe_megatron.inputs.megatron.unknown_arguments import validate_argument_names
from kvpipe_megatron.inputs.megatron.yaml_config import (
    is_sectioned_config,
    read_flat_config,
    remove_overridden_arguments,
)
from kvpipe_megatron.planning.model import ModelShape
from kvpipe_megatron.planning.plan import Plan
from kvpipe_megatron.planning.presets import PRESETS


@dataclass
class JobSources:
    model_name: str = "model"
    model: ModelShape | None = None  # None if `arguments` describe it
    saved_plan: Plan | None = None
    saved_plan_path: str | None = None
    arguments: dict[str, Any] = field(default_factory=dict)
    flag_names: set[str] = field(default_factory=set)  # the arguments that are not from a file
    notes: list[str] = field(default_factory=list)
    input_paths: list[Path] = field(default_factory=list)

    def format_name(self, name: str) -> str:
        """Return the argument `name` as a flag or as a key of its file, for error messages."""
        if name in self.flag_names or self.model or not self.input_paths:
            return format_flag(name)
        return f"{name} in {self.input_paths[0]}"

    def create_reader(self, **updates: Any) -> ArgumentReader:
        return ArgumentReader(self.arguments | updates, self.format_name)


def read_job_sources(
    model: str | Path | None, launch_line: Sequence[str], option_texts: Mapping[str, Any]
) -> JobSources:
    """Merge `model`, `launch_line` and `option_texts`, in ascending order of precedence."""
    sources = JobSources()
    flags = parse_launch_line(launch_line, sources.notes) if launch_line else {}
    flags = validate_argument_names(flags, format_flag, sources.notes, strict=False)
    reader = ArgumentReader(flags, format_flag)
    for source in (model, reader.get_str("kv_pipe_config"), reader.get_str("yaml_cfg")):
        if source is not None:
            _read_source(str(source), sources)
    flags |= {f"kv_pipe_{name}": text for name, text in option_texts.items() if text is not None}
    sources.arguments = remove_overridden_arguments(sources.arguments, flags) | flags
    sources.flag_names = set(flags)
    if plan_path := sources.arguments.get("kv_pipe_plan"):
        sources.saved_plan, sources.saved_plan_path = read_plan(str(plan_path)), str(plan_path)
        sources.input_paths.append(Path(str(plan_path)))
    return sources


def _read_source(source: str, sources: JobSources) -> None:
    if source.lower() in PRESETS and not os.path.isfile(source):  # noqa: PTH113 (never raises)
        sources.model = PRESETS[source.lower()]
        return
    path = _resolve_config_path(source)
    document = read_document(path)
    sources.input_paths.append(path)
    has_generic_name = path.stem in ("config", "model_config", "run_config")
    sources.model_name = path.absolute().parent.name if has_generic_name else path.stem
    is_plan_report = "shared_layers" in document and "model_type" not in document
    try:
        if document.get("format") == PLAN_FILE.tag or is_plan_report:  # a report raises
            sources.saved_plan, sources.saved_plan_path = (
                PLAN_FILE.decode_document(document),
                str(path),
            )
        elif is_sectioned_config(document):
            config = read_sectioned_config(document) | read_bridge_settings(document)
            sources.arguments |= validate_argument_names(config, str, sources.notes, strict=False)
        elif is_huggingface_config(document):
            sources.model, notes = read_huggingface_model(document, sources.model_name)
            sources.notes += notes
        else:
            config = read_flat_config(document)
            sources.arguments |= validate_argument_names(config, str, sources.notes, strict=True)
    except KVPipeError as error:
        raise KVPipeError(f"{path}: {error}") from error


def _resolve_config_path(source: str) -> Path:
    if not os.path.exists(source):  # noqa: PTH110 (never raises)
        raise KVPipeError(
            f"{source!r} is neither a file nor a preset.{format_suggestion(source, PRESETS)} "
            f"Give one of {', '.join(PRESETS)}, "
            "or the path of a YAML file, a config.json or its directory."
        )
    path = Path(source)
    if path.suffix in (".sh", ".slurm", ".sbatch", ".py"):
        raise KVPipeError(
            f"{path} is a script, which is never run. Paste its launch line: kvpipe plan -- FLAGS."
        )
    if not path.is_dir():
        return path
    for name in ("config.json", "run_config.yaml"):
        if (path / name).exists():
            return path / name
    raise KVPipeError(f"The directory {path} has no config.json or run_config.yaml. Name the file.")
