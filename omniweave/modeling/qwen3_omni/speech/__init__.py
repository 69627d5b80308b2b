"""Qwen3-Omni's speech: streaming it, running its stages alone, and tuning the voice."""
