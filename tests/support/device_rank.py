"""One rank of a device test: `doctor`, `doctor-with-crossings` or `train`, and then their flags."""

import os
import sys
from dataclasses import replace


def pack_kv_between_layers():
    """Pack and unpack K/V between all layers, which tests the boundary on a single rank."""
    from kvpipe_megatron.hosts.patching import register_post_import_hook, wrap_attribute

    def wrap_init(init):
        def init_packing_layer(layer, config, *, role, **kwargs):
            from kvpipe_megatron.runtime.boundary import BoundaryLayout, get_packed_kv_width

            layout = BoundaryLayout(config.hidden_size, get_packed_kv_width(config))
            input_layout = layout if role.input_groups else None
            output_layout = layout if role.output_groups else None
            role = replace(role, input_layout=input_layout, output_layout=output_layout)
            init(layer, config, role=role, **kwargs)

        return init_packing_layer

    register_post_import_hook(
        "kvpipe_megatron.runtime.layer",
        lambda layer: wrap_attribute(layer.ConvertedLayer, "__init__", wrap_init),
    )


def main():
    if checkout := os.environ.get("ENGINE_ON_CPU"):
        from tests.support import transformer_engine_cpu

        transformer_engine_cpu.install_cpu_kernels(checkout)
    task, *flags = sys.argv[1:]
    if task == "train":
        from kvpipe_megatron import __main__ as launcher

        del sys.argv[1]
        return launcher.main()
    if task == "doctor-with-crossings":
        pack_kv_between_layers()
    from kvpipe_megatron.cli.main import main as kvpipe

    return kvpipe(["doctor", *flags])


if __name__ == "__main__":
    main()
