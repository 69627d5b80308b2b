import json
import pickle
import shutil

import pytest
import torch
import transformers
from accelerate import Accelerator, ParallelismConfig
from peft import get_peft_model

import omniweave as ow
from omniweave.training.packs import Collator
from tests.helpers import RecordGradients, StopAt, arguments, make_trainer
from tests.reference import assert_same_tensors, gradients, load_reference, reference_loss


@pytest.mark.parametrize("batch_size", [1, 2])
def test_the_step_does_not_depend_on_batching(model, checkpoint, processor, rows, tmp_path, batch_size):
    reference, record = load_reference(checkpoint), RecordGradients()
    expected = reference_loss(reference, processor, rows, balance=True)
    expected.backward()
    model.config.output_router_logits = True
    packing = ow.PackingCallback(processor, 170)
    packs = packing.pack(rows)
    settings = {"per_device_train_batch_size": batch_size, "gradient_accumulation_steps": 10, "learning_rate": 0.0}
    trainer = make_trainer(model, packing, packs, tmp_path, [record], packs, **settings)
    trainer.train()
    assert_same_tensors(record.gradients, gradients(reference))
    assert trainer.evaluate()["eval_loss"] == pytest.approx(expected.item(), rel=1e-5)
    log = trainer.state.log_history[0]
    assert (log["tokens"], log["pack_fill"]) == (packs.tokens, pytest.approx(packs.fill, abs=1e-4))
    assert log["tokens_per_second"] > 0


def test_packs_come_once_per_epoch_in_a_new_order(model, processor, tmp_path, monkeypatch):
    seen, build = [], Collator._build

    def record(self, slots, cp_rank):
        seen.extend(slot.number for slot in slots if slot.step.labels)
        return build(self, slots, cp_rank)

    monkeypatch.setattr(Collator, "_build", record)
    packing = ow.PackingCallback(processor, 100)
    packs = packing.pack([[{"role": "user", "content": "x " * 15}, {"role": "assistant", "content": "y"}]] * 12)
    make_trainer(
        model, packing, packs, tmp_path, (), packs, num_train_epochs=2, eval_strategy="steps", eval_steps=5
    ).train()
    first, second = seen[: len(packs)], seen[len(packs) :]
    assert sorted(first) == sorted(second) == list(range(len(packs)))
    assert first != second


@pytest.mark.parametrize(("workers", "lora"), [(0, False), (2, True)])
def test_resume_is_exact_even_after_a_kill_while_saving(checkpoint, processor, rows, tmp_path, workers, lora):
    def train(folder, callbacks=(), resume=False):
        torch.manual_seed(0)
        model = ow.AutoOmniModel.from_pretrained(checkpoint)
        model = get_peft_model(model, ow.lora_config(model)) if lora else model
        packing = ow.PackingCallback(processor, 170)
        settings = {"optim": "adamw_torch", "learning_rate": 1e-2, "lr_scheduler_type": "linear", "num_train_epochs": 2}
        settings |= {"save_strategy": "steps", "save_steps": 1, "dataloader_num_workers": workers}
        settings |= {"dataloader_persistent_workers": bool(workers)}
        trainer = make_trainer(model, packing, packing.pack(rows * 2), tmp_path / folder, callbacks, **settings)
        trainer.train(resume)
        return model.state_dict(), trainer.state.max_steps

    expected, steps = train("unbroken")
    train("broken", [StopAt(steps // 2 + 2)])
    (tmp_path / f"broken/checkpoint-{steps // 2 + 2}/trainer_state.json").write_text('{"global_st')
    assert_same_tensors(train("broken", resume=True)[0], expected, tolerance=0)
    assert json.loads((tmp_path / f"broken/checkpoint-{steps}/trainer_state.json").read_text())["epoch"] == 2


def test_a_plain_accelerate_loop(model, checkpoint, processor, rows):
    accelerator, packing = Accelerator(cpu=True), ow.PackingCallback(processor, 170)
    packing.attach(model)
    wrapped, loader = accelerator.prepare(model.train(), packing.loader(packing.pack(rows), accumulation=10))
    for batch in loader:
        accelerator.backward(wrapped(**batch, output_router_logits=True).loss)
    reference_loss(reference := load_reference(checkpoint), processor, rows, balance=True).backward()
    assert_same_tensors(gradients(model), gradients(reference))


def test_the_collator_and_packs_can_be_sent_to_spawned_workers(model, processor, rows, tmp_path):
    packing = ow.PackingCallback(processor, tower_cache=tmp_path)
    packing.attach(model.requires_grad_(False))
    packing.open_tower_cache(model)
    collate, packs = pickle.loads(pickle.dumps((packing.collate, packing.pack(rows))))
    batch = pickle.loads(pickle.dumps(collate([packs[0]])))
    torch.testing.assert_close(model(**batch).loss, reference_loss(model, processor, rows), rtol=1e-5, atol=0)


def test_a_file_that_breaks_in_mid_run_is_named_or_skipped(processor, rows, tmp_path):
    image = shutil.copy(rows[1]["images"][0], tmp_path)
    rows = [rows[0], rows[1] | {"images": [image]}]
    strict, lenient = (ow.PackingCallback(processor, skip_bad_rows=each) for each in (False, True))
    packs = strict.pack(rows)
    with open(image, "r+b") as file:
        file.truncate(3000)
    with pytest.raises(ow.DataError, match=r"row 2: cannot read image .*wide.png"):
        strict.collate([packs[0]])
    assert lenient.collate([packs[0]])["input_ids"].shape[1] == packs.lengths.tokens[0]


@pytest.mark.parametrize("name", ["kanana_v"])
@pytest.mark.parametrize(
    ("settings", "fix"),
    [
        ({"label_smoothing_factor": 0.1}, "label_smoothing_factor=0"),
        ({"neftune_noise_alpha": 5}, "neftune_noise_alpha"),
        ({"auto_find_batch_size": True}, "lower max_length"),
        ({"train_sampling_strategy": "group_by_length"}, "'random' or 'sequential'"),
        ({"accelerator_config": {"dispatch_batches": True}}, "dispatch_batches"),
        ({"deepspeed": "zero3.json"}, "DeepSpeed ZeRO"),
        ({"parallelism_config": ParallelismConfig(cp_size=2)}, "cp_size to PackingCallback"),
    ],
)
def test_settings_that_would_go_wrong_name_their_fix(model, processor, tmp_path, settings, fix):
    # Set afterwards, as some need packages or ranks that are not here.
    late = {key: value for key, value in settings.items() if key in ("deepspeed", "parallelism_config")}
    args = arguments(tmp_path, **{key: value for key, value in settings.items() if key not in late})
    vars(args).update(late)
    with pytest.raises(ow.SetupError, match=fix):
        ow.PackingCallback(processor).on_init_end(args, None, None, model=model)


def test_impossible_set_ups_fail_at_once(qwen_processor, checkpoints, tmp_path):
    with pytest.raises(ow.SetupError, match="torchrun --nproc_per_node 2"):
        ow.PackingCallback(qwen_processor, cp_size=2)
    stock = transformers.AutoModelForMultimodalLM.from_pretrained(checkpoints["qwen3_omni"])
    with pytest.raises(ow.SetupError, match="AutoOmniModel"):
        make_trainer(stock, ow.PackingCallback(qwen_processor), None, tmp_path)


@pytest.mark.parametrize("name", ["qwen3_omni"])
def test_a_balance_loss_that_cannot_know_its_step_is_refused(model, processor, rows):
    batch = processor.encode(rows, add_generation_prompt=False)
    with pytest.raises(ow.SetupError, match="count_labels=True"):
        model.train()(**batch, output_router_logits=True, num_items_in_batch=1000)
