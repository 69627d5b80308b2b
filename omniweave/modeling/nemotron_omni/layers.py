"""Upstream's Nemotron-H layers, with a packed forward pass beside their own."""

from typing import Any

from torch import Tensor, nn
from transformers.activations import ReLUSquaredActivation
from transformers.models.nemotron_h import modeling_nemotron_h as upstream

from omniweave.modeling.elementwise import rms_norm, squared_relu
from omniweave.modeling.experts import factored_adapters
from omniweave.modeling.layers import self_attention
from omniweave.modeling.linear import project
from omniweave.modeling.mlp import in_runs


def ungated_mlp(widen: nn.Module, activation: nn.Module, narrow: nn.Module, rows: Tensor) -> Tensor:
    activate = squared_relu if isinstance(activation, ReLUSquaredActivation) else activation
    return in_runs(lambda run: project(narrow, activate(project(widen, run))), rows)


class NemotronOmniMLP(upstream.NemotronHMLP):
    def forward(self, x: Tensor) -> Tensor:
        return ungated_mlp(self.up_proj, self.act_fn, self.down_proj, x) if x.ndim == 2 else super().forward(x)


class NemotronOmniMoE(upstream.NemotronHMoE):
    def forward(self, hidden_states: Tensor) -> Tensor:
        rows = hidden_states.flatten(0, -2)
        _, weights, choices = self.gate(rows)
        # The routed experts come last, so that a checkpoint's replay stops before their second product.
        shared = self.shared_experts(rows)
        with factored_adapters(self.experts) as experts:
            routed = experts(project(self.fc1_latent_proj, rows), choices, weights)
        return (project(self.fc2_latent_proj, routed) + shared).view_as(hidden_states)


class NemotronOmniBlock(upstream.NemotronHBlock):
    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        if "layout" not in kwargs:
            return super().forward(hidden_states, *args, **kwargs)
        normed, layout = rms_norm(self.norm, hidden_states), kwargs["layout"]
        if self.block_type == "full_attention":
            mixed = self_attention(self.mixer, normed, None, layout, kwargs["kept"])
        else:
            mixed = self.mixer(normed, layout=layout) if self.block_type == "linear_attention" else self.mixer(normed)
        # Its routers are balanced by a bias, not by a loss.
        return hidden_states + mixed, None
