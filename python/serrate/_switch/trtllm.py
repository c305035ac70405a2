"""TensorRT-LLM, of which the switch takes ops but no import path."""

from serrate._switch.upstream import Upstream

TRTLLM = Upstream(
    package="tensorrt_llm", distribution="tensorrt-llm", namespace="trtllm", is_heavy=True
)
