"""One training step of a pretrained ResNet-50: an ordinary program, for `opconform capture` to run.

It needs `pip install transformers`, and downloads microsoft/resnet-50 (100 MB) from Hugging Face on first use.
"""

import os

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

import torch
from transformers import ResNetForImageClassification

torch.manual_seed(0)
model = ResNetForImageClassification.from_pretrained("microsoft/resnet-50").train()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

images, labels = torch.randn(2, 3, 224, 224), torch.tensor([281, 207])
loss = model(images, labels=labels).loss
loss.backward()
optimizer.step()
print(f"loss {loss.item():.6f}")
