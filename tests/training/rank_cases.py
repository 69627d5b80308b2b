"""Runs under torchrun for `test_ranks.py`: many cases in one launch, each leaving its result in a file."""

import faulthandler
import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from accelerate import Accelerator
from peft import get_peft_model
from transformers import Trainer
from transformers.distributed import DistributedConfig

import omniweave as ow
from omniweave.modeling.weights import whole
from tests.helpers import RecordGradients, StopAt, arguments, make_trainer
from tests.reference import wake_adapters


def set_up(case):
    options = {"output_router_logits": case.get("balance", False)}
    options |= {"dtype": case["dtype"]} if "dtype" in case else {}
    if fsdp := case.get("fsdp"):
        sizes = {"fsdp_size": fsdp, "dp_replicate_size": dist.get_world_size() // fsdp, "ep_size": case.get("ep", 1)}
        options["distributed_config"] = DistributedConfig(**sizes, fsdp_mixed_precision=case.get("bf16", False))
    model = ow.AutoOmniModel.from_pretrained(case["checkpoint"], **options)
    if "lora" in case:
        model = wake_adapters(get_peft_model(model, ow.lora_config(model, **case["lora"])))
    processor = ow.AutoOmniProcessor.from_pretrained(case["checkpoint"])
    packing = ow.PackingCallback(processor, case.get("max_length", 200), case.get("cp", 1), **case.get("packing", {}))
    return model, packing, {"save_only_model": bool(fsdp), "bf16": case.get("bf16", False)} | case.get("settings", {})


def step(case, folder):
    """One optimizer step over all rows."""
    model, packing, settings = set_up(case)
    rows, record = case["rows"], RecordGradients()

    def pad(rows):
        return packing.processor.encode(rows, add_generation_prompt=False).data

    settings |= {"gradient_accumulation_steps": len(rows), "learning_rate": 0.0, "remove_unused_columns": False}
    if case.get("data") == "own collator":
        trainer = Trainer(model, arguments(folder, **settings), pad, rows, callbacks=[packing, record])
    else:
        dataset = packing.share(rows, pad, count_labels=True) if case.get("data") == "shared" else packing.pack(rows)
        trainer = make_trainer(model, packing, dataset, folder, [record], dataset, **settings)
    trainer.train()
    result = {"gradients": record.gradients, "log": trainer.state.log_history[0]}
    if trainer.eval_dataset is not None:
        result["eval_loss"] = trainer.evaluate()["eval_loss"]
    if trainer.args.hub_model_id:
        trainer.args.hub_model_id += f"-{case['name']}"
        trainer.push_to_hub()
    else:
        trainer.save_model()
    return result


def own_loop(case, folder):
    accelerator = Accelerator(cpu=True)
    model, packing, _ = set_up(case)
    packing.attach(model)
    loader = packing.loader(packing.pack(case["rows"]), accumulation=len(case["rows"]))
    wrapped, loader = accelerator.prepare(model.train(), loader)
    total = 0
    for batch in loader:
        accelerator.backward(loss := wrapped(**batch).loss)
        total += accelerator.reduce(loss.detach(), "mean").item()
    gradients = {name: each.grad for name, each in model.named_parameters() if each.grad is not None}
    return {"gradients": gradients, "log": {"loss": total}}


def resume(case, folder):
    """The weights after two epochs, unbroken and then resumed from inside the second."""

    def train(name, callbacks=(), resume=False):
        model, packing, settings = set_up(case)
        settings |= {"optim": "adamw_torch", "learning_rate": 1e-2, "lr_scheduler_type": "linear", "max_grad_norm": 1}
        settings |= {"num_train_epochs": 2, "save_strategy": "steps", "save_steps": 1, "save_total_limit": 1}
        trainer = make_trainer(model, packing, packing.pack(case["rows"]), folder / name, callbacks, **settings)
        trainer.train(resume)
        dist.barrier()
        return {key: whole(each).clone() for key, each in model.state_dict().items()}, trainer.state

    unbroken, state = train("unbroken")
    stopped = train("broken", [StopAt(state.max_steps // 2 + 1)])[1]
    assert 1 < stopped.epoch < 2
    resumed, last = train("broken", resume=True)
    return {
        "unbroken": unbroken,
        "resumed": resumed,
        "tokens": [state.num_input_tokens_seen, last.num_input_tokens_seen],
    }


def fault(case, folder):
    try:
        message = step(case, folder) and None
    except ow.OmniweaveError as error:
        message = str(error)
    messages = [None] * dist.get_world_size()
    dist.all_gather_object(messages, message)
    return {"messages": messages}


if __name__ == "__main__":
    dist.init_process_group("gloo")
    work = Path(sys.argv[1])
    for label, case in json.loads((work / "cases.json").read_text()).items():
        print("case", label, flush=True)
        faulthandler.dump_traceback_later(90, exit=True)  # a hang shows where it is, and ends the launch
        result = globals()[case.get("run", "step")](case, work / label)
        if dist.get_rank() == 0:
            torch.save(result, work / f"{label}.pt")
    dist.destroy_process_group()
