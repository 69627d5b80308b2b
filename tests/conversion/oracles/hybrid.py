"""Megatron's hybrid decoder from its local layers. Import it before Megatron, which looks for Mamba's CUDA kernels."""

# ruff: noqa: E402
import sys
import types

import torch
import torch.nn.functional as F
from recurrence import recurrence


class GatedNorm(torch.nn.Module):
    def __init__(self, size, eps, group_size, **_):
        super().__init__()
        self.weight, self.eps, self.group_size = torch.nn.Parameter(torch.ones(size)), eps, group_size

    def forward(self, rows):
        return (
            F.rms_norm(rows.unflatten(-1, (-1, self.group_size)), [self.group_size], eps=self.eps).flatten(-2)
            * self.weight
        )


def convolve_and_scan(projected, weight, bias, dt_bias, rates, D, headdim, ngroups, **_):
    gate, mixed, steps = projected[0].split([len(D) * headdim, len(weight), len(D)], 1)
    mixed = F.silu(F.conv1d(F.pad(mixed.T, (weight.shape[1] - 1, 0)), weight[:, None], bias, groups=len(weight))).T
    x, (b, c) = mixed[:, : gate.shape[1]], mixed[:, gate.shape[1] :].unflatten(1, (2, ngroups, -1)).unbind(1)
    y = recurrence(x.unflatten(1, (-1, headdim)), F.softplus(steps + dt_bias), rates, b, c, D)
    return (y.flatten(1) * F.silu(gate))[None]


for _name in ("", ".ops", ".ops.triton", ".ops.triton.layernorm_gated", ".ops.triton.ssd_combined"):
    _module = sys.modules[f"mamba_ssm{_name}"] = types.ModuleType(f"mamba_ssm{_name}")
    _module.RMSNorm, _module.__version__ = GatedNorm, "2.2.6"
    _module.mamba_split_conv1d_scan_combined = _module.mamba_chunk_scan_combined = convolve_and_scan
# The mixer needs einops only to swap the first two axes and to drop an axis of one.
sys.modules["einops"] = _module = types.ModuleType("einops")
_module.rearrange = lambda x, pattern, **_: x.squeeze(1) if pattern == "d 1 w -> d w" else x.transpose(0, 1)
_module.repeat = None

from megatron.core.activations import squared_relu
from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.ssm.mamba_layer import MambaLayer, MambaLayerSubmodules
from megatron.core.ssm.mamba_mixer import MambaMixer, MambaMixerSubmodules
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer import ModuleSpec, TransformerLayer, TransformerLayerSubmodules
from megatron.core.transformer.torch_norm import WrappedTorchNorm

# Bridge reads this from a Mamba layer's input projection, which it takes to be Transformer Engine's.
ColumnParallelLinear.tp_size = property(lambda self: self.config.tensor_model_parallel_size)


def settings(text):
    """Those of `TransformerConfig` in which the hybrid model differs."""
    return {
        "layernorm_epsilon": text["layer_norm_epsilon"],
        "gated_linear_unit": False,
        "activation_func": squared_relu,
        "is_hybrid_model": True,
        "qk_layernorm": False,
        "mamba_state_dim": text["ssm_state_size"],
        "mamba_head_dim": text["mamba_head_dim"],
        "mamba_num_heads": text["mamba_num_heads"],
        "mamba_num_groups": text["n_groups"],
        "moe_router_score_function": "sigmoid",
        "moe_router_enable_expert_bias": True,
        "moe_router_topk_scaling_factor": text["routed_scaling_factor"],
        "moe_shared_expert_intermediate_size": text["moe_shared_expert_intermediate_size"],
    }


def build(config, text, vocab_size, **options):
    def half(experts, *names):
        whole = get_gpt_layer_local_spec(experts, normalization="RMSNorm").submodules
        parts = {name: getattr(whole, name) for name in (*names, "sharded_state_dict_keys_map")}
        return ModuleSpec(TransformerLayer, submodules=TransformerLayerSubmodules(**parts))

    mixer = ModuleSpec(MambaMixer, submodules=MambaMixerSubmodules(ColumnParallelLinear, RowParallelLinear))
    mamba = MambaLayerSubmodules(norm=WrappedTorchNorm, mixer=mixer, mamba_bda=get_bias_dropout_add)
    mamba.sharded_state_dict_keys_map = {"norm.": "mixer.in_proj.layer_norm_"}
    layers = {
        "mamba_layer": ModuleSpec(MambaLayer, submodules=mamba),
        "attention_layer": half(None, "input_layernorm", "self_attention", "self_attn_bda"),
        "mlp_layer": half(None, "pre_mlp_layernorm", "mlp", "mlp_bda"),
        "moe_layer": half(config.num_moe_experts, "pre_mlp_layernorm", "mlp", "mlp_bda"),
    }
    try:
        from megatron.core.models.hybrid.hybrid_block import HybridStack, HybridStackSubmodules
        from megatron.core.models.hybrid.hybrid_model import HybridModel
    except ModuleNotFoundError:
        from megatron.core.models.mamba import MambaModel
        from megatron.core.ssm import mamba_block

        mamba_block.TENorm = WrappedTorchNorm
        spec = ModuleSpec(mamba_block.MambaStack, submodules=mamba_block.MambaStackSubmodules(**layers))
        return MambaModel(config, spec, vocab_size, hybrid_override_pattern=text["pattern"], **options)
    spec = ModuleSpec(HybridStack, submodules=HybridStackSubmodules(**layers, final_norm=WrappedTorchNorm))
    return HybridModel(config, spec, vocab_size, hybrid_layer_pattern=text["pattern"], **options)
