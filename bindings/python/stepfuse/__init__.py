"""Fused LLM-training kernels."""
