"""MindSpeed-LLM, which patches Megatron 0.12 for Ascend devices when it is imported."""

import sys


def is_host() -> bool:
    return "mindspeed_llm" in sys.modules
