"""Trains a small convolutional network on noise. It knows nothing of opconform.

opconform watch examples/train.py
opconform watch --backend examples/buggy_kernels.py examples/train.py
"""

from collections import OrderedDict

import torch
import torch.nn.functional as F
from torch import nn


def block(channels_in, channels_out):
    conv, norm = nn.Conv2d(channels_in, channels_out, 3, padding=1), nn.GroupNorm(4, channels_out)
    return nn.Sequential(OrderedDict(conv=conv, norm=norm, act=nn.ReLU(inplace=True), pool=nn.MaxPool2d(2)))


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(block(3, 16), block(16, 24), block(24, 32))
        self.dropout, self.head = nn.Dropout(0.1), nn.Linear(32, 10)

    def forward(self, images):
        return self.head(self.dropout(self.blocks(images).mean((2, 3))))


torch.manual_seed(0)
model = Classifier()
optimiser = torch.optim.AdamW(model.parameters())
images, labels = torch.randn(8, 3, 16, 16), torch.randint(10, (8,))
for step in range(1, 21):
    loss = F.cross_entropy(model(images), labels)
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
    if step % 10 == 0:
        print(f"step {step}: loss {loss.item():.4f}")
