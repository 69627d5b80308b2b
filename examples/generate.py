"""Ask about an image: python examples/generate.py MODEL_OR_ADAPTER IMAGE QUESTION"""

import sys

import omniweave as ow

path, image, question = sys.argv[1:]
model = ow.AutoOmniModel.from_pretrained(path, device_map="auto")
processor = ow.AutoOmniProcessor.from_pretrained(path)

messages = [{"role": "user", "content": [{"type": "image", "image": image}, {"type": "text", "text": question}]}]
inputs = processor.encode([messages]).to(model.device)
tokens = model.generate_text(**inputs, max_new_tokens=64)
print(processor.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
