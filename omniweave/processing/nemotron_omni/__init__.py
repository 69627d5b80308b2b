"""Prompts, images, video and audio for Nemotron Omni."""
