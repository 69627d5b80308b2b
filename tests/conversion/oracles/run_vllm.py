"""One rank of real vLLM on CPU, with its model classes, loaders, processors and LoRA, but without its engine."""

# ruff: noqa: E402
import json
import os
import sys
from pathlib import Path
from unittest.mock import Mock

os.environ |= {"VLLM_TARGET_DEVICE": "cpu", "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"}
os.environ |= {"VLLM_HOST_IP": "127.0.0.1", "TORCHDYNAMO_DISABLE": "1", "VLLM_CACHE_ROOT": f"{sys.argv[1]}/cache"}

import torch
import torch.nn.functional as F

torch.library.define("_C::gelu_quick", "(Tensor(a!) out, Tensor x) -> ()")

from PIL import Image
from recurrence import recurrence
from vllm.config import set_current_vllm_config
from vllm.distributed import init_distributed_environment, initialize_model_parallel, model_parallel_is_initialized
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.lora.layers import fused_moe as lora_experts
from vllm.lora.request import LoRARequest
from vllm.lora.worker_manager import WorkerLoRAManager
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.fused_moe import UnquantizedFusedMoEMethod
from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.sharded_state_loader import ShardedStateLoader
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models import registry
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.platforms.cpu import CpuPlatform
from vllm.renderers import ChatParams, renderer_from_config

FOLDER, RANKS, RANK = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])


def attend(self, query, key, value, **_):
    query, key, value = (each.view(len(each), -1, self.head_size).transpose(0, 1) for each in (query, key, value))
    return F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True).transpose(0, 1).flatten(1)


def apply_experts(self, layer, x, topk_weights, topk_ids, **_):
    pre = torch.einsum("th,tkih->tki", x, layer.w13_weight[topk_ids.long()])
    width = layer.w2_weight.shape[2]
    active = pre.relu() ** 2 if pre.shape[2] == width else F.silu(pre[..., :width]) * pre[..., width:]
    return torch.einsum("tk,tki,tkhi->th", topk_weights, active, layer.w2_weight[topk_ids.long()])


def mix(self, hidden_states, **_):
    """vLLM's own projections, sections and norm, around a recurrence token by token."""
    sizes = self.tped_intermediate_size, self.tped_conv_size, self.tped_dt_size
    gate, mixed, steps = self.in_proj(hidden_states)[0].split(sizes, -1)
    padded = F.pad(mixed.T, (self.conv_kernel_size - 1, 0))
    mixed = F.silu(F.conv1d(padded, self.conv1d.weight, self.conv1d.bias, groups=sizes[1])).T
    x, b, c = self.split_hidden_states_B_C_fn(mixed)
    b, c = (each.unflatten(1, (-1, self.ssm_state_size)) for each in (b, c))
    y = recurrence(x.unflatten(1, (-1, self.head_dim)), F.softplus(steps + self.dt_bias), self.A, b, c, self.D)
    return self.out_proj(self.norm(y.flatten(1), gate))[0]


# The compiled kernels are absent.
CpuPlatform.check_and_update_config = classmethod(lambda *_: None)
CpuPlatform.get_device_communicator_cls = classmethod(
    lambda _: "vllm.distributed.device_communicators.base_device_communicator.DeviceCommunicatorBase"
)
CPUUnquantizedExperts._supports_grouped_gemm = classmethod(lambda *_: (True, None))
TritonExperts._supports_current_device = staticmethod(lambda: True)
Attention.forward = attend
MambaMixer2.forward = mix
UnquantizedFusedMoEMethod.apply = apply_experts
UnquantizedFusedMoEMethod.is_monolithic = False
registry._run_in_subprocess = lambda function: function()


def load(config):
    if not model_parallel_is_initialized():
        init_distributed_environment(RANKS, RANK, f"file://{FOLDER}/rendezvous", RANK, "gloo")
        initialize_model_parallel(
            config.parallel_config.tensor_parallel_size, config.parallel_config.pipeline_parallel_size
        )
    model = initialize_model(config).eval()
    for each in model.parameters():
        each.fill_(torch.nan)
    get_model_loader(config.load_config).load_weights(model, config.model_config)
    unloaded = [name for name, each in model.named_parameters() if each.isnan().any()]
    assert not unloaded, unloaded
    for module in model.modules():
        module.cpu_linear = F.linear
    return model


def logits(model, config, ids, positions=None, embeddings=None):
    ids = torch.tensor(ids)
    if positions is None:
        positions = torch.arange(len(ids)).expand(3, -1) if config.model_config.uses_mrope else range(len(ids))
    with set_forward_context(None, config):
        embeddings = model.embed_input_ids(ids) if embeddings is None else embeddings
        return model.compute_logits(model(None, torch.as_tensor(positions), inputs_embeds=embeddings))


def serve(model, config, messages, content_format):
    """A chat request's way through the renderer and the processor, then the model's logits for it."""
    for part in (part for each in messages if isinstance(each["content"], list) for part in each["content"]):
        if part["type"] == "image":
            part |= {"type": "image_pil", "image_pil": Image.open(part.pop("path"))}
    # As the docs tell users of Nemotron Omni to do.
    thinking = {"enable_thinking": False} if "Nemotron" in type(model).__name__ else {}
    options = ChatParams(
        chat_template_content_format=content_format,
        chat_template_kwargs={"add_generation_prompt": True} | thinking,
    )
    _, (prompt,) = renderer_from_config(config).render_chat([messages], options)
    ids = prompt["prompt_token_ids"]
    if not hasattr(model, "abstractor") or "mm_kwargs" not in prompt:
        return {"ids": ids}
    is_image = torch.zeros(len(ids), dtype=torch.bool)
    for each in prompt["mm_placeholders"]["image"]:
        is_image[each.offset : each.offset + each.length] = each.is_embed
    features = model.embed_multimodal(**prompt["mm_kwargs"].get_data())
    embeddings = model.embed_input_ids(torch.tensor(ids), features, is_multimodal=is_image)
    return {"ids": ids, "logits": logits(model, config, ids, embeddings=embeddings)}


def largest_image(config):
    """The tokens that vLLM budgets for an image, and those of the dummy image with which it measures memory."""
    processor = MULTIMODAL_REGISTRY.create_processor(config.model_config)
    dummy = processor.get_dummy_mm_inputs({"image": 1})
    stated = processor.info.get_mm_max_tokens_per_item(config.model_config.max_model_len, {"image": 1})["image"]
    return stated, dummy["mm_placeholders"]["image"][0].get_num_embeds()


def adapter_updates(model, config, folder):
    """Puts the adapter into vLLM's LoRA layers. Returns the update that each slice of each layer then holds."""
    lora_experts.FusedMoEKernelModularImpl, lora_experts.FusedMoEModularMethod = Mock, Mock()
    for module in model.modules():
        if hasattr(module, "routed_experts"):
            module.routed_experts.quant_method.moe_kernel = Mock(fused_experts=Mock(spec=TritonExperts))
            module._replace_quant_method = Mock()
    worker = WorkerLoRAManager(config, torch.device("cpu"), model.embedding_modules)
    worker.create_lora_manager(model, config)
    lora = worker._load_adapter(LoRARequest("tuned", 1, folder))
    manager, names = worker._adapter_manager, list(lora.loras)
    packed = {name for members in manager.packed_modules.values() for name in members}
    unmapped = [name for name in names if name.removesuffix(".base_layer") not in {*manager.modules, *packed}]
    manager.add_adapter(lora)
    manager.activate_adapter(1)
    updates = {}
    for name, module in manager.modules.items():
        for stem in ("w13_", "w2_") if hasattr(module, "w13_lora_a_stacked") else ("",):
            if hasattr(module, f"{stem}lora_a_stacked"):
                pairs = zip(
                    getattr(module, f"{stem}lora_a_stacked"), getattr(module, f"{stem}lora_b_stacked"), strict=True
                )
                key = f"{name}.routed_experts.{stem}weight" if stem else f"{name}.weight"
                if name in lora.loras:
                    updates[key] = torch.cat([b[0] @ a[0] for a, b in pairs], -2).squeeze(0)
    return {"keys": len(names), "unmapped": unmapped, "updates": updates}


@torch.no_grad()
def run(job):
    sizes = {"tensor_parallel_size": RANKS} | job.get("engine", {})
    settings = {"enforce_eager": True, "dtype": "float32", "max_model_len": 2048, "distributed_executor_backend": "mp"}
    settings["trust_remote_code"] = any(Path(job["model"]).glob("*.py"))
    arguments = EngineArgs(model=job["model"], compilation_config={"custom_ops": ["none"]}, **settings, **sizes)
    config = arguments.create_engine_config()
    with set_current_vllm_config(config):
        model, result = load(config), {}
        if "save" in job:
            Path(job["save"]).mkdir(exist_ok=True)
            ShardedStateLoader.save_model(model, job["save"], max_size=300_000)
        if "ids" in job:
            result["logits"] = logits(model, config, job["ids"], job.get("positions"))
        if "chats" in job:
            result["chats"] = [serve(model, config, each, job["content_format"]) for each in job["chats"]]
            result["largest_image"] = largest_image(config)
        return result | (adapter_updates(model, config, job["adapter"]) if "adapter" in job else {})


for name, job in json.loads((FOLDER / "jobs.json").read_text()).items():
    result = run(job)
    if RANK == 0:
        torch.save(result, FOLDER / f"{name}.pt")
torch.distributed.barrier()
