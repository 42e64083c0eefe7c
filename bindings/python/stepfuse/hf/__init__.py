"""Puts stepfuse's kernels into one loaded Hugging Face model: Qwen3, Qwen2 or Llama."""

from stepfuse.hf._patch import Report, patch, unpatch

__all__ = ["Report", "patch", "unpatch"]
