"""Runs under torchrun for `test_tuning.py`: one optimizer step of each case, in one launch."""

import faulthandler
import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from transformers.distributed import DistributedConfig

import omniweave as ow
from omniweave.modeling.weights import whole
from tests.speech.test_tuning import RANK_CASES, one_step, prepared

if __name__ == "__main__":
    dist.init_process_group("gloo")
    checkpoint, work = sys.argv[1], Path(sys.argv[2])
    rows, processor = json.loads((work / "rows.json").read_text()), ow.AutoOmniProcessor.from_pretrained(checkpoint)
    results = {}
    for label, (tuning, sharding) in RANK_CASES.items():
        faulthandler.dump_traceback_later(90, exit=True)
        options = {"distributed_config": DistributedConfig(**sharding)} if sharding else {}
        model = prepared(ow.AutoOmniModel.from_pretrained(checkpoint, **options), tuning)
        results[label] = one_step(model, processor, rows, work / label, save_only_model=bool(sharding))

    model = ow.AutoOmniModel.from_pretrained(checkpoint, distributed_config=DistributedConfig(fsdp_size=2))
    model.add_voice("mia", like="aiden")
    results["voices"] = whole(model.talker.model.codec_embedding.weight)[2303:2305]
    try:
        ow.PackingCallback(processor, cp_size=2).pack(rows)
    except ow.SetupError as error:
        results["refusal"] = str(error)
    if dist.get_rank() == 0:
        torch.save(results, work / "results.pt")
    dist.destroy_process_group()
