"""python -m benchmarks.memory: the formula for memory per rank, and its table for the published models."""

from benchmarks.standins import config_and_processor

GB = 1e9
# Parameters in all, and those that LoRA of rank 16 or full tuning of the decoder trains.
_PUBLISHED = {
    "qwen3_omni": {"total": 35.26e9, "lora": 0.642e9, "full": 30.53e9, "layer": 0.623e9},
    "kanana_v": {"total": 3.668e9, "lora": 0.026e9, "full": 3.008e9, "layer": 0.263e9},
}
_RESERVE = 8 * GB  # the CUDA context, one chunk of logits or one run of an MLP, and fragmentation


def activation_bytes(text, length, cp_size, element_size, grouped):
    """The peak above the weights with checkpointing. `grouped` is the CUDA expert block, with all experts at once."""
    hidden, queries = text.hidden_size, text.num_attention_heads * text.head_dim
    keys = 2 * text.num_key_value_heads * text.head_dim
    kinds = getattr(text, "layers_block_type", ["full_attention"] * text.num_hidden_layers)
    kept = len(kinds) * hidden + kinds.count("full_attention") * queries
    if hasattr(text, "moe_intermediate_size"):
        top_k, inner = text.num_experts_per_tok, text.moe_intermediate_size
        feed_forward = top_k * (2 * inner + grouped * (2 * hidden + 4 * inner))
    else:
        feed_forward = 0  # a dense MLP holds one run of rows at a time, whatever the length
    replayed = 8 * hidden + 2 * queries + 2 * keys + feed_forward
    if "linear_attention" in kinds:
        # A layer has one mixer, and ungated experts. Mamba's is its projection, convolution and scan, with gradients.
        inner = text.mamba_num_heads * text.mamba_head_dim
        mamba = 12 * inner + 8 * text.n_groups * text.ssm_state_size
        replayed = 8 * hidden + max(mamba, feed_forward // 2 + 3 * text.moe_shared_expert_intermediate_size)
    gathered = 3 * keys * (cp_size > 1)
    return element_size * length * ((kept + replayed) / cp_size + gathered)


def longest_sample(name, tuning, gpus, cp_size, device_bytes):
    sizes, text = _PUBLISHED[name], config_and_processor(name, True)[0].get_text_config()
    if tuning == "lora":
        weights = 2 * sizes["total"] / gpus + 16 * sizes["lora"]  # every rank holds the adapters
    else:
        weights = (4 * sizes["total"] + 12 * sizes["full"]) / gpus
    gathered = 8 * sizes["layer"] * (gpus > 1)
    room = device_bytes - _RESERVE - weights - gathered
    return min(int(room / activation_bytes(text, 1, cp_size, 2, grouped=True)), 10**7), weights


def main():
    print("| Model | Tuning | GPUs | cp size | Weights and optimizer per GPU | Longest sample |\n" + "| --- " * 6 + "|")
    rows = [("qwen3_omni", "lora", *each) for each in ((1, 1), (2, 1), (2, 2), (4, 4), (8, 8))]
    rows += [("qwen3_omni", "full", *each) for each in ((8, 8), (16, 1), (16, 4))]
    rows += [("kanana_v", tuning, *each) for tuning in ("lora", "full") for each in ((1, 1), (2, 2))]
    for name, tuning, gpus, cp_size in rows:
        tokens, weights = longest_sample(name, tuning, gpus, cp_size, 85 * GB)
        longest = f"{tokens // 1000}k" if tokens >= 1000 else "does not fit"
        print(f"| {name} | {tuning} | {gpus} | {cp_size} | {weights / GB:.0f} GB | {longest} |")


if __name__ == "__main__":
    main()
