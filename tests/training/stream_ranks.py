"""Runs under torchrun for `test_streaming.py`: two context-parallel groups, one with far more data than the other."""

import faulthandler
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import omniweave as ow
from tests.helpers import RecordGradients, StopAt, make_trainer


def train(folder, callbacks=(), resume=False, **settings):
    model = ow.AutoOmniModel.from_pretrained(checkpoint, output_router_logits=True)
    packing = ow.PackingCallback(processor, 200, cp_size=2)
    packs = packing.pack(ow.load_conversations(work / "*.jsonl", streaming=True), buffer_packs=2)
    make_trainer(model, packing, packs, work / folder, callbacks, **settings).train(resume)
    return model.state_dict()


if __name__ == "__main__":
    faulthandler.dump_traceback_later(300, exit=True)
    dist.init_process_group("gloo")
    checkpoint, work = sys.argv[1], Path(sys.argv[2])
    processor, record = ow.AutoOmniProcessor.from_pretrained(checkpoint), RecordGradients()
    train("step", [record], max_steps=1, gradient_accumulation_steps=5)

    run = {
        "max_steps": 6,
        "gradient_accumulation_steps": 2,
        "learning_rate": 0.1,
        "save_strategy": "steps",
        "save_steps": 4,
    }
    result = {"gradients": record.gradients, "unbroken": train("unbroken", **run), "messages": [None] * 4}
    train("broken", [StopAt(4)], **run)
    dist.barrier()
    result["resumed"] = train("broken", resume=True, dataloader_num_workers=1, **run)

    if dist.get_rank() == 0:
        (work / "000.jsonl").write_text("{oops\n")
    dist.barrier()
    try:
        train("fault", max_steps=1)
    except ow.DataError as error:
        dist.all_gather_object(result["messages"], str(error))
    if dist.get_rank() == 0:
        torch.save(result, work / "result.pt")
    dist.destroy_process_group()
