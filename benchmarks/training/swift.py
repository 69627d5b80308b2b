"""ms-swift as a rival. It needs other library versions than ours, so its own Python runs this file as a script.

It takes one sample at a time, since its packing needs flash-attn, in as many optimizer steps as the other set-ups.
Only its `trainer.train` is on the clock.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def _tagged(row):
    media = {"images": [], "audios": [], "videos": []}

    def text(part):
        if part["type"] == "text":
            return part["text"]
        media[f"{part['type']}s"].append(part[part["type"]])
        return f"<{part['type']}>"

    def content(value):
        return value if isinstance(value, str) else "".join(map(text, value))

    return {"messages": [turn | {"content": content(turn["content"])} for turn in row["messages"]], **media}


def run_swift(python, model, processor, lora, cell):
    """`model` is ours, with no adapter; `lora` is None for full tuning."""
    with tempfile.TemporaryDirectory() as folder:
        model.processor = processor
        model.save_pretrained(Path(folder, "model"))
        common = {"model": f"{folder}/model", "output_dir": f"{folder}/out", "use_cpu": cell.job.device == "cpu"}
        common |= {"torch_dtype": str(model.dtype).removeprefix("torch."), "bf16": cell.job.device == "cuda"}
        common |= {"tuner_type": "lora" if lora else "full", "dataloader_num_workers": cell.job.workers}
        if lora:
            modules = sorted(name.replace("language_model.", "") for name in lora.target_modules)
            common |= {"lora_rank": lora.r, "target_modules": modules}
            common["target_parameters"] = (
                sorted({name.partition("mlp.")[2] for name in lora.target_parameters or []}) or None
            )
        runs = []
        for number, job in enumerate((cell.warm_up, cell.job)):
            rows = [json.loads(line) for line in Path(job.data).read_text().splitlines()]
            (data := Path(folder, f"{number}.jsonl")).write_text(
                "".join(json.dumps(_tagged(row)) + "\n" for row in rows)
            )
            per_step = -(-len(rows) // len(job.steps))
            runs.append(
                common
                | {"dataset": [str(data)], "num_train_epochs": job.epochs, "gradient_accumulation_steps": per_step}
            )
        environment = {"HF_HUB_OFFLINE": "1", "USE_HF": "1", "ENABLE_AUDIO_OUTPUT": "0", "USE_AUDIO_IN_VIDEO": "1"}
        environment["MODELSCOPE_CACHE"] = folder
        command = [python, "-P", __file__, json.dumps(runs), result := Path(folder, "result.json")]
        process = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
        if process.returncode:
            sys.exit(f"ms-swift failed:\n{process.stderr[-3000:]}")
        run = json.loads(result.read_text())
    ours = model.train().requires_grad_(False)(**processor.encode(rows[:per_step], False).to(model.device)).loss.item()
    return run | {"first_loss_gap": abs(run["first_loss"] / ours - 1)}


def _train(settings):
    from swift.arguments import SftArguments
    from swift.pipelines.train.sft import SwiftSft

    class Timed(SwiftSft):
        def train(self, trainer):
            start = time.perf_counter()
            trainer.train()
            first_loss = trainer.state.log_history[0]["loss"]
            return {"seconds": time.perf_counter() - start, "first_loss": first_loss}

    plain = {"model_type": "qwen3_omni_moe", "per_device_train_batch_size": 1, "gradient_checkpointing": False}
    plain |= {"vit_gradient_checkpointing": False, "dataset_shuffle": False, "train_dataloader_shuffle": False}
    plain |= {"logging_steps": 1, "report_to": ["none"], "save_strategy": "no", "check_model": False, "strict": True}
    return Timed(SftArguments(**plain, fp16=False, lora_dropout=0.0, max_length=10**6, **settings)).main()


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps([_train(settings) for settings in json.loads(sys.argv[1])][-1]))
