"""Each hand-written pass against autograd, on odd shapes."""

import itertools

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model, inject_adapter_in_model
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.models.llama.modeling_llama import LlamaConfig, LlamaMLP

import omniweave as ow
from omniweave.modeling import attention_kernels, kernels, loss, mlp, routing
from omniweave.modeling.attention import attention
from omniweave.modeling.attention_kernels import Segments
from omniweave.modeling.experts import mixture
from omniweave.modeling.linear import LowRankMap, apply_map
from tests.helpers import one_batch
from tests.reference import assert_same_tensors, gradients, results, wake_adapters


def randoms(*shapes):
    torch.manual_seed(0)
    return [torch.randn(shape) * shape[-1] ** -0.5 for shape in shapes]


@pytest.mark.parametrize("rows", [1, 37, 1031])
def test_a_low_rank_linear_map(rows, monkeypatch):
    for module in ("kernels", "linear"):
        monkeypatch.setattr(f"omniweave.modeling.{module}.LONG_PRODUCT", 10**7)
    inputs = randoms((rows, 131), (150, 131), (3, 131), (150, 3), (150,))
    expected = results(lambda x, weight, down, up, bias: F.linear(x, weight + up @ down, bias), *inputs)
    assert_same_tensors(results(lambda x, *rest: apply_map(LowRankMap(*rest[:3]), x, rest[3]), *inputs), expected, 1e-5)


@pytest.mark.parametrize("recompute", [False, True])
def test_a_gated_mlp_in_runs(recompute, monkeypatch):
    monkeypatch.setattr(mlp, "_CPU_ROWS", 16)
    block = LlamaMLP(LlamaConfig(hidden_size=22, num_attention_heads=1, intermediate_size=35))
    block = wake_adapters(inject_adapter_in_model(LoraConfig(r=3, target_modules=["up_proj", "down_proj"]), block))
    (rows,), outcomes = randoms((37, 22)), []
    for function in (block.requires_grad_(), lambda each: mlp.gated_mlp(block, each, recompute)):
        block.zero_grad()
        (output := function(given := rows.clone().requires_grad_())).square().sum().backward()
        outcomes.append(gradients(block) | {"output": output, "rows": given.grad})
    assert_same_tensors(*outcomes, 1e-5)
    saved = (output := mlp.gated_mlp(block, rows, recompute)).grad_fn.saved_tensors
    assert sum(len(each) for each in saved if each is not None and each.shape in ((16, 35), (5, 35))) == (
        0 if recompute else 2 * 37
    )


@pytest.mark.parametrize("twins", [False, True])
@pytest.mark.parametrize("tokens", [1, 203])
def test_experts_with_low_rank_updates(tokens, twins, monkeypatch):
    monkeypatch.setattr(routing, "prefers_onednn", lambda *_: not twins)
    inputs = randoms(
        (tokens, 130), (tokens, 2), (7, 258, 130), (7, 3, 130), (7, 258, 3), (7, 130, 129), (7, 3, 129), (7, 130, 3)
    )
    # One expert is far busier than the rest, and the last stays idle.
    choices = (torch.rand(tokens, 6) + 0.5 * (torch.arange(6) == 2)).topk(2).indices
    assert (len(routing.route(choices, inputs[2]).groups) < len(choices.unique())) == twins

    def plain(rows, weights, *factors):
        first, second = (weight + up @ down for weight, down, up in (factors[:3], factors[3:]))
        gates, ups = torch.einsum("th,eih->tei", rows, first).chunk(2, -1)
        outputs = torch.einsum("tei,ehi->teh", F.silu(gates) * ups, second)
        return (outputs[torch.arange(tokens)[:, None], choices] * weights[..., None]).sum(1)

    def lean(rows, weights, *factors):
        return mixture(rows, choices, weights, LowRankMap(*factors[:3]), LowRankMap(*factors[3:]))

    assert_same_tensors(results(lean, *inputs), results(plain, *inputs), 1e-5)


@pytest.mark.parametrize(
    ("kernel", "causal"), [*itertools.product(["Kernel", "_CpuKernel"], [False, True]), ("_BlockwiseKernel", True)]
)
def test_attention_over_segments(kernel, causal, monkeypatch):
    if kernel == "_BlockwiseKernel" and not torch.backends.mkldnn.is_available():
        pytest.skip("needs oneDNN")
    monkeypatch.setattr("omniweave.modeling.attention.kernel_for", lambda *_: getattr(attention_kernels, kernel)())
    queries, keys = np.array([3, 1, 17, 200, 529, 131, 771]), np.array([3, 9, 40, 200, 594, 801, 771])
    segments = Segments(np.r_[0, queries.cumsum()], np.r_[0, keys.cumsum()], causal)
    blocks = [torch.ones(q, k).tril(k - q if causal else k) for q, k in zip(queries, keys, strict=True)]

    def plain(q, k, v):
        scores = torch.einsum("qhd,khd->hqk", q, k.repeat_interleave(3, 1)) * 2.5
        weights = scores.masked_fill(torch.block_diag(*blocks) == 0, -torch.inf).softmax(-1)
        return torch.einsum("hqk,khd->qhd", weights, v.repeat_interleave(3, 1)).flatten(1)

    inputs = randoms((1652, 6, 10), (2418, 2, 10), (2418, 2, 10))
    assert_same_tensors(results(lambda *each: attention(*each, segments, 2.5), *inputs), results(plain, *inputs), 1e-5)


def test_the_head_loss_in_chunks(monkeypatch):
    monkeypatch.setattr(loss, "_LOGITS_AT_ONCE", 7 * 53)
    inputs, targets, head = randoms((30, 11), (53, 11)), torch.randint(53, (30,)), loss.Head(11, 53, bias=False)
    actual = results(
        lambda rows, weight: torch.func.functional_call(head, {"weight": weight}, (rows, targets)), *inputs
    )
    expected = results(lambda rows, weight: F.cross_entropy(rows @ weight.T, targets, reduction="sum"), *inputs)
    assert_same_tensors(actual, expected, 1e-5)


@pytest.mark.parametrize("name", ["qwen3_omni"])
def test_expert_lora_builds_nothing_as_large_as_the_experts(model, processor, rows):
    shapes = {each.shape for each in model.decoder.parameters() if each.ndim == 3}

    class NoWholeExperts(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            assert getattr(result, "shape", None) not in shapes or function.is_view, function
            return result

    model, (batch, _) = get_peft_model(model, ow.lora_config(model, r=4)), one_batch(processor, rows)
    with NoWholeExperts():
        model.train()(**batch).loss.backward()


def test_a_checkpoint_replays_a_layer_without_its_attention(model, processor, rows, monkeypatch):
    calls, kernel = [], attention_kernels.kernel_for(torch.device("cpu"), torch.float32, 16, True)
    forward = type(kernel).forward
    monkeypatch.setattr(type(kernel), "forward", lambda *args: calls.append(1) or forward(*args))
    model.train().activation_checkpointing_enable()
    model(**one_batch(processor, rows[:1])[0]).loss.backward()
    assert len(calls) == sum(name.endswith(".o_proj") for name, _ in model.decoder.named_modules())


def test_the_cuda_arrangement_is_right_and_compiles_once(model, processor, rows, monkeypatch):
    """Grouped experts and compiled functions, on CPU. `test_gpu.py` has the real kernels."""
    model = wake_adapters(get_peft_model(model, ow.lora_config(model, r=8))).train()
    model.activation_checkpointing_enable()

    def gradients_of(rows):
        model.zero_grad()
        model(**one_batch(processor, rows, share_prefixes=False)[0]).loss.backward()
        return gradients(model)

    expected = gradients_of(rows)
    monkeypatch.setattr(kernels, "_should_compile", lambda rows: len(rows) > 1)
    monkeypatch.setattr(routing, "_can_group", lambda _: True)
    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend="aot_eager"):
        assert_same_tensors(gradients_of(rows), expected)
        compiled = torch._dynamo.utils.counters["stats"]["unique_graphs"]
        gradients_of(rows[1:] + rows[:3])
    assert 0 < compiled == torch._dynamo.utils.counters["stats"]["unique_graphs"]
