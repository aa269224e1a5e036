"""One training step of each of five tiny architectures, with random weights.

pip install transformers diffusers
opconform capture -o llama.cases examples/training_steps.py llama [--autocast]
"""

import os
import sys

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("USE_HUB_KERNELS", "0")

import diffusers
import torch
import torch.nn.functional as F
import transformers

SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}


def resnet():
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1], num_labels=10)
    model = transformers.ResNetForImageClassification(config)
    return model, lambda: model(torch.randn(2, 3, 32, 32), labels=torch.tensor([3, 7])).loss


def vit():
    model = transformers.ViTForImageClassification(transformers.ViTConfig(image_size=32, num_labels=10, **SIZES))
    return model, lambda: model(torch.randn(2, 3, 32, 32), labels=torch.tensor([3, 7])).loss


def whisper():
    halves = {"layers": 1, "attention_heads": 4, "ffn_dim": 64}
    sizes = {f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in halves.items()}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
    config = transformers.WhisperConfig(vocab_size=100, d_model=32, max_source_positions=20, **sizes, **tokens)
    model = transformers.WhisperForConditionalGeneration(config)
    return model, lambda: model(torch.randn(2, 80, 40), labels=torch.randint(100, (2, 9))).loss


def llama():
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=100, num_key_value_heads=2, **SIZES))
    tokens = torch.randint(100, (2, 17))
    return model, lambda: model(tokens, labels=tokens).loss


def unet():
    blocks = {"down_block_types": ("DownBlock2D", "AttnDownBlock2D"), "up_block_types": ("AttnUpBlock2D", "UpBlock2D")}
    model = diffusers.UNet2DModel(block_out_channels=(16, 32), layers_per_block=1, norm_num_groups=4, **blocks)
    noise = torch.randn(2, 3, 16, 16)
    return model, lambda: F.mse_loss(model(noise, torch.tensor([10, 700])).sample, noise)


MODELS = {each.__name__: each for each in (resnet, vit, whisper, llama, unet)}


def train(model, loss, *, autocast=False):
    optimiser = torch.optim.AdamW(model.train().parameters())
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        value = loss()
    value.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
    optimiser.step()


if __name__ == "__main__":
    torch.manual_seed(0)
    train(*MODELS[sys.argv[1]](), autocast="--autocast" in sys.argv)
