"""Prompts, media and positions for Qwen3-Omni."""
