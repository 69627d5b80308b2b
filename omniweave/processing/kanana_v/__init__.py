"""Prompts and images for Kanana-V."""
