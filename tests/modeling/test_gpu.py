"""The CUDA kernels against the plain reference. Run with `pytest -m gpu`."""

import functools

import numpy as np
import pytest
import torch
from peft import get_peft_model

import omniweave as ow
from omniweave.modeling.attention import attention
from omniweave.modeling.attention_kernels import Kernel, Segments
from omniweave.modeling.experts import SQUARED_RELU, SWIGLU, mixture
from omniweave.modeling.linear import LowRankMap
from omniweave.modeling.nemotron_omni import scan
from tests.helpers import make_trainer, one_batch
from tests.modeling.test_nemotron_omni import mamba_inputs, packed_mamba, plain_mamba
from tests.reference import (
    assert_same_direction,
    assert_same_tensors,
    gradients,
    load_reference,
    reference_loss,
    results,
    wake_adapters,
)

pytestmark = pytest.mark.gpu
BFLOAT16 = 2e-2  # a few roundings of 2**-8


def on_gpu(batch):
    return {key: each.cuda() if torch.is_tensor(each) else each for key, each in batch.items()}


@pytest.mark.parametrize("queries", [[5, 700, 1, 130], [2, 300, 1, 130], [9000]])
@pytest.mark.parametrize(("size", "causal"), [(128, True), (72, False)])
def test_varlen_attention(queries, size, causal):
    torch.manual_seed(0)
    keys = [5, 700, 1, 130] if len(queries) > 1 else queries
    segments = Segments(np.r_[0, np.cumsum(queries)], np.r_[0, np.cumsum(keys)], causal)
    q = torch.randn(sum(queries), 8, size, device="cuda").bfloat16()
    k, v = torch.randn(2, sum(keys), 2, size, device="cuda").bfloat16()
    expected = results(
        lambda *each: Kernel().forward(*each, segments, 0.1)[0].flatten(1), q.float(), k.float(), v.float()
    )
    assert_same_tensors(results(lambda *each: attention(*each, segments, 0.1), q, k, v), expected, BFLOAT16)


@pytest.mark.parametrize("tokens", [3, 777])
@pytest.mark.parametrize(("activation", "wide"), [(SWIGLU, 80), (SQUARED_RELU, 40)], ids=["gated", "ungated"])
def test_grouped_experts_with_idle_ones_and_no_host_sync(tokens, activation, wide):
    torch.manual_seed(0)
    shapes = [
        (tokens, 64),
        (tokens, 3),
        (12, wide, 64),
        (12, 8, 64),
        (12, wide, 8),
        (12, 64, 40),
        (12, 8, 40),
        (12, 64, 8),
    ]
    inputs = [(torch.randn(shape, device="cuda") * shape[-1] ** -0.5).bfloat16() for shape in shapes]
    choices = torch.rand(tokens, 9, device="cuda").topk(3).indices + 1

    def block(rows, weights, *factors):
        return mixture(rows, choices, weights, LowRankMap(*factors[:3]), LowRankMap(*factors[3:]), activation)

    assert_same_tensors(results(block, *inputs), results(block, *(each.float() for each in inputs)), BFLOAT16)
    torch.cuda.set_sync_debug_mode("error")
    try:
        block(*(each.requires_grad_() for each in inputs)).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("kernels", [False, True])
def test_mamba_convolution_and_scan(kernels, monkeypatch):
    if kernels:
        pytest.importorskip("mamba_ssm")
        pytest.importorskip("causal_conv1d")
    else:
        monkeypatch.setattr(scan, "_kernel", lambda *_: None)
    sequences = scan.Sequences(np.cumsum([0, 5, 700, 1, 130]))
    inputs = mamba_inputs(836, heads=8, size=64, state=128)
    expected = results(functools.partial(plain_mamba, sequences, 128), *inputs)
    rounded = [inputs[0].cuda().bfloat16(), *(each.cuda() for each in inputs[1:])]
    assert_same_tensors(results(functools.partial(packed_mamba, sequences, 128), *rounded), expected, BFLOAT16)


@pytest.mark.parametrize("lora", [False, True])
def test_a_pack_equals_one_sample_at_a_time(model, checkpoint, processor, rows, lora, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    reference, rows = load_reference(checkpoint), rows * 2
    if lora:
        reference = wake_adapters(get_peft_model(reference, ow.lora_config(model, r=4)))
        model = wake_adapters(get_peft_model(model, ow.lora_config(model, r=4)))
    expected = reference_loss(reference, processor, rows, balance=True)
    expected.backward()
    model.cuda().train().activation_checkpointing_enable()
    for share_prefixes in (True, False):
        model.zero_grad()
        batch = on_gpu(one_batch(processor, rows, share_prefixes=share_prefixes)[0])
        (loss := model(**batch, output_router_logits=True).loss).backward()
        torch.testing.assert_close(loss.cpu(), expected, rtol=1e-5, atol=0)
        assert_same_tensors(gradients(model), gradients(reference))

    model.zero_grad()
    with torch.autocast("cuda", torch.bfloat16):
        loss = model(**batch, output_router_logits=True).loss
    loss.backward()
    torch.testing.assert_close(loss.cpu(), expected, rtol=BFLOAT16, atol=0)
    assert_same_direction(gradients(model), gradients(reference))


def test_trainer_learns_in_bfloat16_and_new_packs_compile_nothing(checkpoint, processor, rows, tmp_path):
    torch.compiler.reset()
    model = ow.AutoOmniModel.from_pretrained(checkpoint, dtype=torch.bfloat16, device_map="auto")
    model = get_peft_model(model, ow.lora_config(model))
    settings = {"use_cpu": False, "bf16": True, "optim": "adamw_torch", "learning_rate": 1e-2, "num_train_epochs": 3}
    settings |= {"dataloader_num_workers": 2, "activation_checkpointing": True}
    losses = []
    for repeats, stance in ((3, "default"), (4, "fail_on_recompile")):
        packing = ow.PackingCallback(processor, share_prefixes=False, tower_cache=tmp_path / "cache")
        with torch.compiler.set_stance(stance):
            losses.append(
                make_trainer(model, packing, packing.pack(rows * repeats), tmp_path, **settings).train().training_loss
            )
    assert losses[1] < losses[0]
    inputs = processor.encode([row | {"messages": row["messages"][:-1]} for row in rows]).to("cuda")
    assert (
        model.generate_text(**inputs, max_new_tokens=3, min_new_tokens=3).shape[1] == inputs["input_ids"].shape[1] + 3
    )
