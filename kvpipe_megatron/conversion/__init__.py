"""Conversion of a pretrained model to shared K/V."""

from kvpipe_megatron.hf.requirements import validate_dependencies

validate_dependencies("scipy")
