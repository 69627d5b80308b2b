"""Kanana-V."""
