"""Full tuning in a loop of your own: accelerate launch examples/accelerate_loop.py MODEL DATA OUTPUT_DIR"""

import sys

import torch
from accelerate import Accelerator

import omniweave as ow

ACCUMULATION = 2

path, data, output_dir = sys.argv[1:]
accelerator = Accelerator(cpu=not torch.cuda.is_available())
model = ow.AutoOmniModel.from_pretrained(path, dtype=torch.float32).train()
packing = ow.PackingCallback(ow.AutoOmniProcessor.from_pretrained(path), max_length=8192)
packing.attach(model)
loader = packing.loader(packing.pack(ow.load_conversations(data)), accumulation=ACCUMULATION)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
wrapped, optimizer, loader = accelerator.prepare(model, optimizer, loader)

for number, batch in enumerate(loader, 1):
    # Each loss is already this batch's share of its step's mean.
    accelerator.backward(wrapped(**batch).loss)
    if number % ACCUMULATION == 0 or number == len(loader):
        optimizer.step()
        optimizer.zero_grad()
model.save_pretrained(output_dir, is_main_process=accelerator.is_main_process)
