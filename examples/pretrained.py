"""The loss and gradients of a pretrained language model on one sentence. It downloads distilbert/distilgpt2.

pip install transformers
opconform watch examples/pretrained.py
opconform watch --backend onnxruntime examples/pretrained.py
"""

import os

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("USE_HUB_KERNELS", "0")

from transformers import AutoModelForCausalLM, AutoTokenizer

NAME = "distilbert/distilgpt2"

model = AutoModelForCausalLM.from_pretrained(NAME).eval()
tokens = AutoTokenizer.from_pretrained(NAME)("The loss drifted after we moved the model.", return_tensors="pt")
loss = model(**tokens, labels=tokens["input_ids"]).loss
loss.backward()
print(f"loss {loss.item():.4f}")
