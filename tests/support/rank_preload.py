"""The fork server's imports, which let a rank start in milliseconds."""

import gc
import importlib
import importlib.util

from kvpipe_megatron.hosts import cpu

cpu.install()
for module in ("core.models.gpt.gpt_layer_specs", "core.optimizer", "core.pipeline_parallel"):
    importlib.import_module(f"megatron.{module}")
if importlib.util.find_spec("megatron.training"):
    for module in ("training", "core.datasets.gpt_dataset"):
        importlib.import_module(f"megatron.{module}")
    # It imports transformers, which takes longer than the rest of a launch.
    if importlib.import_module("megatron.core.package_info").MINOR >= 17:
        importlib.import_module("megatron.core.tokenizers.text")
for module in ("pytest", "tests.support.megatron_model", "kvpipe_megatron.hosts.mcore.gpt_model"):
    importlib.import_module(module)
# Otherwise each rank's first garbage collection would touch, and so copy, every imported object.
gc.freeze()
