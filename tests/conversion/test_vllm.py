"""Against real vLLM's model classes. `make test-vllm` installs them and runs these tests."""

import pytest
import torch
from safetensors.torch import load_file

import omniweave as ow
from tests import builders
from tests.conversion.checks import IDS, assert_same_tensors, logits_of, run_oracle, tensors_in, write_adapter
from tests.conversion.conftest import SIZES

pytestmark = pytest.mark.vllm

POSITIONS = torch.stack([torch.arange(24), torch.arange(24) // 2, torch.arange(24) % 5])  # as an image's differ


@pytest.fixture(scope="module")
def originals(originals, tmp_path_factory):
    """vLLM builds only the standard ViTs, of which this is the smallest."""
    sizes = SIZES["nemotron_omni"] | {"vision": {"hidden_size": 384, "num_hidden_layers": 12, "num_attention_heads": 6}}
    folder = tmp_path_factory.mktemp("nemotron")
    builders.write_checkpoint("nemotron_omni", folder, **sizes)
    return originals | {"nemotron_omni": folder}


def assert_read_back(state, original, folder):
    """vLLM holds Mamba's `-exp(A_log)`, whose logarithm may differ in the last bit."""
    found, expected = tensors_in(ow.convert(state, folder, "hf", base=original)), tensors_in(original)
    rates = [name for name in expected if name.endswith("A_log")]
    torch.testing.assert_close([found[name] for name in rates], [expected[name] for name in rates], atol=3e-7, rtol=0)
    assert_same_tensors(folder, expected | {name: found[name] for name in rates})


def text_job(name, model, **more):
    positions = {"positions": POSITIONS.tolist()} if name == "qwen3_omni" else {}
    return {"model": model, "ids": IDS[0].tolist(), **positions, **more}


def assert_text_logits(result, name, original):
    positions = {"position_ids": POSITIONS[:, None].float()} if name == "qwen3_omni" else {}
    torch.testing.assert_close(result["logits"], logits_of(original, **positions), atol=1e-4, rtol=0)


def rank_state(folder, rank):
    return {key: each for path in folder.glob(f"model-rank-{rank}-*") for key, each in load_file(path).items()}


@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_vllm_loads_every_value_and_gives_our_logits(name, original, tmp_path, ranks):
    originals, jobs = {name: original}, {}
    if name == "kanana_v":
        sizes = {"text": {"tie_word_embeddings": True}, "vision": {"num_heads": 4}}
        originals["tied"] = builders.write_checkpoint(name, tmp_path / "tied", **sizes)
    for name, original in originals.items():
        export = ow.convert(original, tmp_path / f"{name}-export", "vllm")
        ours = ow.convert(original, tmp_path / f"{name}-ours", "vllm", tp_size=ranks)
        jobs[name] = text_job(name, export, save=tmp_path / f"{name}-theirs")
        jobs[f"{name}-sharded"] = text_job(name, ours, engine={"load_format": "sharded_state"})
    results = run_oracle("vllm", jobs, tmp_path, ranks)
    for name, original in originals.items():
        assert_text_logits(results[name], name, original)
        assert_text_logits(results[f"{name}-sharded"], name, original)
        ours, theirs = tmp_path / f"{name}-ours", tmp_path / f"{name}-theirs"
        for rank in range(ranks):
            torch.testing.assert_close(rank_state(ours, rank), rank_state(theirs, rank), atol=0, rtol=0)
        assert_read_back(theirs, original, tmp_path / f"{name}-back")


@pytest.mark.parametrize(
    "engine",
    [{"tensor_parallel_size": 1, "pipeline_parallel_size": 2}, {"mm_encoder_tp_mode": "data"}],
    ids=["pp", "dp"],
)
def test_we_read_pipeline_stages_and_replicated_towers(originals, tmp_path, engine):
    if "pipeline_parallel_size" in engine:  # vLLM fails to build Qwen3-Omni's audio tower on a later stage
        originals = {"kanana_v": originals["kanana_v"]}
    jobs = {
        name: {
            "model": ow.convert(each, tmp_path / name, "vllm"),
            "save": tmp_path / f"{name}-theirs",
            "engine": engine,
        }
        for name, each in originals.items()
    }
    run_oracle("vllm", jobs, tmp_path, ranks=2)
    for name, original in originals.items():
        assert_read_back(jobs[name]["save"], original, tmp_path / f"{name}-back")


def chats(media):
    wide, tall = ({"type": "image", "path": str(media / each)} for each in ("wide.png", "tall.jpg"))

    def turn(role, *parts):
        return {"role": role, "content": [{"type": "text", "text": x} if isinstance(x, str) else x for x in parts]}

    return [
        [turn("user", wide, "What is this?")],
        [
            turn("system", "Be brief."),
            turn("user", "Compare them.", wide, tall),
            turn("assistant", "Alike."),
            turn("user", "Why?"),
        ],
        [{"role": "user", "content": "the list.\n"}, {"role": "assistant", "content": "is"}, turn("user", "the end")],
    ]


def assert_served_as_tuned(sources, media, tmp_path, **content_formats):
    jobs = {
        name: {"model": ow.convert(each, tmp_path / name, "vllm"), "chats": chats(media)}
        | {"content_format": content_formats.get(name, "auto")}
        for name, each in sources.items()
    }
    for name, result in run_oracle("vllm", jobs, tmp_path).items():
        processor = ow.AutoOmniProcessor.from_pretrained(sources[name])
        stated, found = result["largest_image"]
        assert 0 < found <= stated
        for messages, served in zip(chats(media), result["chats"], strict=True):
            inputs = dict(processor.encode([{"messages": messages}]))
            assert served["ids"] == inputs["input_ids"][0].tolist()
            if name == "kanana_v" and "pixel_values" in inputs:
                expected = logits_of(sources[name], inputs.pop("input_ids"), **inputs)
                torch.testing.assert_close(served["logits"], expected, atol=1e-4, rtol=0)


def test_chats_are_served_with_the_tuned_prompt(originals, media, tmp_path):
    # vLLM does not see that this small template takes lists of parts, as it does with the published one.
    assert_served_as_tuned(originals, media, tmp_path, qwen3_omni="openai", nemotron_omni="openai")


def test_published_templates_are_served_with_the_tuned_prompt(shared, qwen_standin, media, tmp_path):
    sources = {"qwen3_omni": qwen_standin, "kanana_v": shared / "standins/kanana_v/checkpoint"}
    assert_served_as_tuned(sources, media, tmp_path)


@pytest.mark.parametrize("name", ["qwen3_omni", "nemotron_omni"])
def test_vllm_maps_every_key_of_an_adapter(name, original, tmp_path):
    towers = name == "qwen3_omni"
    adapter = write_adapter(original, tmp_path / "adapter", towers=towers, alpha_pattern={"o_proj": 3})
    lora = ow.convert(adapter, tmp_path / "lora", "vllm")
    engine = {"enable_lora": True, "enable_tower_connector_lora": towers}
    job = {"model": ow.convert(original, tmp_path / "model", "vllm"), "adapter": lora, "engine": engine}
    result = run_oracle("vllm", {"lora": job}, tmp_path)["lora"]
    assert result["unmapped"] == []
    assert 2 * result["keys"] == len(tensors_in(lora))

    ow.AutoOmniModel.from_pretrained(adapter).merge_and_unload().save_pretrained(tmp_path / "merged")
    before, after = (
        rank_state(ow.convert(each, tmp_path / f"state{number}", "vllm", tp_size=1), 0)
        for number, each in enumerate((original, tmp_path / "merged"))
    )
    changes = {key: after[key] - each for key, each in before.items() if not torch.equal(after[key], each)}
    changes = {key.replace("experts._shared_experts._layer", "shared_experts"): each for key, each in changes.items()}
    torch.testing.assert_close(result["updates"], changes, atol=1e-6, rtol=0)
