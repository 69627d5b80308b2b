"""Convert checkpoints and adapters between the Hugging Face, Megatron and vLLM layouts."""
