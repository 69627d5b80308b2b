"""One rank of real megatron-core on CPU: loads a checkpoint into a GPTModel, gives its logits, and saves it again."""

import contextlib
import json
import sys
from pathlib import Path

import hybrid
import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.dist_checkpointing import ShardedObject, ShardedTensor
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.tensor_parallel.random import CudaRNGStatesTracker
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe import moe_utils

# Megatron assumes a GPU in these places.
torch.cuda.synchronize = lambda *_: None
torch.cuda.current_device = lambda: "cpu"
CudaRNGStatesTracker.fork = lambda *_: contextlib.nullcontext()
moe_utils.te_general_gemm = None


def build(text, tp=1, pp=1, ep=1, etp=1, vocab_size=None, **_):
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(tp, pp, expert_model_parallel_size=ep, expert_tensor_parallel_size=etp)
    experts = text.get("num_experts")
    moe = {"num_moe_experts": experts, "moe_token_dispatcher_type": "allgather", "qk_layernorm": True}
    if experts:
        moe |= {"moe_ffn_hidden_size": text["moe_intermediate_size"], "moe_router_topk": text["num_experts_per_tok"]}
        moe |= {"moe_router_pre_softmax": not text["norm_topk_prob"], "expert_tensor_parallel_size": etp}
    settings = {
        "num_layers": text["num_hidden_layers"],
        "hidden_size": text["hidden_size"],
        "num_attention_heads": text["num_attention_heads"],
        "num_query_groups": text["num_key_value_heads"],
        "kv_channels": text["head_dim"],
        "ffn_hidden_size": text["intermediate_size"],
        "layernorm_epsilon": text.get("rms_norm_eps"),
        "normalization": "RMSNorm",
        "gated_linear_unit": True,
        "activation_func": torch.nn.functional.silu,
        "add_bias_linear": False,
        "use_cpu_initialization": True,
        "perform_initialization": True,
        "pipeline_dtype": torch.float32,
        "tensor_model_parallel_size": tp,
        "pipeline_model_parallel_size": pp,
        "expert_model_parallel_size": ep,
    } | (moe if experts else {})
    options = {
        "vocab_size": vocab_size or text["vocab_size"],
        "max_sequence_length": 256,
        "pre_process": parallel_state.is_pipeline_first_stage(),
        "post_process": parallel_state.is_pipeline_last_stage(),
        "parallel_output": False,
        "share_embeddings_and_output_weights": text.get("tie_word_embeddings", False),
    }
    if text["pattern"]:
        return hybrid.build(TransformerConfig(**settings | hybrid.settings(text)), text, **options).eval()
    spec = get_gpt_layer_local_spec(experts, qk_layernorm=bool(experts), normalization="RMSNorm")
    options |= {"position_embedding_type": "rope", "rotary_base": text["rope_parameters"]["rope_theta"]}
    return GPTModel(TransformerConfig(**settings), spec, **options).eval()


def state_of(model, prefix, metadata=None):
    group = parallel_state.get_data_parallel_group(with_context_parallel=True)
    return model.sharded_state_dict(prefix, metadata={"dp_cp_group": group} | (metadata or {}))


def load(model, state, prefix, folder, strict=True):
    loaded = dist_checkpointing.load(state, folder)
    model.load_state_dict({key.removeprefix(prefix): x for key, x in loaded.items() if key.startswith(prefix)}, strict)


@torch.no_grad()
def run(job, adapt):
    model, prefix = build(**job), job["prefix"]
    load(model, state_of(model, prefix), prefix, job["load"])
    own = adapt(model, job) if "peft" in job else state_of(model, job.get("saved_prefix", prefix), job.get("metadata"))
    if "save" in job:
        rank, ranks = dist.get_rank(), dist.get_world_size()
        state = {
            "model": own,
            "optimizer": ShardedTensor.from_rank_offsets("optimizer.state.exp_avg.x", torch.ones(3), (0, rank, ranks)),
            "rng_state": ShardedObject("rng_state", [rank], (ranks,), (rank,)),
            "iteration": 7,
        }
        Path(job["save"]).mkdir(parents=True, exist_ok=True)
        dist.barrier()
        dist_checkpointing.save(state, job["save"])
    if job.get("pp", 1) > 1:
        return None
    ids = torch.tensor(job["ids"])
    length = ids.shape[1]
    return model(ids, torch.arange(length)[None], torch.ones(1, 1, length, length, dtype=torch.bool).triu(1))[0]


def main(adapt=None):
    folder, ranks, rank = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
    dist.init_process_group("gloo", init_method=f"file://{folder}/rendezvous", rank=rank, world_size=ranks)
    for name, job in json.loads((folder / "jobs.json").read_text()).items():
        result = run(job, adapt)
        if rank == 0:
            torch.save(result, folder / f"{name}.pt")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
