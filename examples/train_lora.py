"""LoRA with the stock Trainer: python examples/train_lora.py MODEL DATA OUTPUT_DIR [HUB_REPO]"""

import sys

from peft import get_peft_model
from transformers import Trainer, TrainingArguments

import omniweave as ow

path, data, output_dir, *repository = sys.argv[1:]
model = ow.AutoOmniModel.from_pretrained(path)
processor = ow.AutoOmniProcessor.from_pretrained(path)
model = get_peft_model(model, ow.lora_config(model, r=16))

packing = ow.PackingCallback(processor, max_length=8192)
trainer = Trainer(
    model=model,
    args=TrainingArguments(
        output_dir, per_device_train_batch_size=1, learning_rate=2e-4, hub_model_id=next(iter(repository), None)
    ),
    train_dataset=packing.pack(ow.load_conversations(data)),
    data_collator=packing.collate,
    processing_class=processor,
    callbacks=[packing],
)
trainer.train()
trainer.save_model()
if repository:
    trainer.push_to_hub()
