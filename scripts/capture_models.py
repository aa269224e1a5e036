"""Writes the `models` suite from real architectures.

    pip install transformers diffusers
    python scripts/capture_models.py [MODEL ...]

With names, it replaces only those models' sections. It downloads about 1 GB of weights from Hugging Face. The
inputs are noise. Half precision is kept to small inputs, since most CPUs emulate it slowly.
"""

import os
import sys
from pathlib import Path

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("USE_HUB_KERNELS", "0")

import diffusers
import torch
import transformers

import opconform
from opconform.language.files import HEADER

SUITE = Path(__file__).parent.parent / "src/opconform/suites/data/models.cases"
RESNET = "microsoft/resnet-50"


def train(output):
    output.float().square().mean().backward()


def resnet():
    """ResNet-50, weights of microsoft/resnet-50: training in float32, and channels-last inference under autocast."""
    model, images = transformers.ResNetForImageClassification.from_pretrained(RESNET), torch.randn(2, 3, 224, 224)
    yield
    model.train()(images, labels=torch.tensor([281, 207])).loss.backward()
    model = model.eval().to(memory_format=torch.channels_last)
    with torch.no_grad(), torch.autocast("cpu", torch.float16):
        model(images[:1].to(memory_format=torch.channels_last))


def vit():
    """ViT-B/16, weights of google/vit-base-patch16-224: training at 224, and at 256x320 with resized positions."""
    model = transformers.ViTForImageClassification.from_pretrained("google/vit-base-patch16-224")
    yield
    train(model(torch.randn(2, 3, 224, 224)).logits)
    train(model(torch.randn(1, 3, 256, 320), interpolate_pos_encoding=True).logits)
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        model(torch.randn(1, 3, 224, 224))


def detr():
    """DETR with its mask head, random weights around microsoft/resnet-50's: training on an odd-sized image."""
    backbone = transformers.ResNetConfig(out_features=["stage1", "stage2", "stage3", "stage4"])
    model = transformers.DetrForSegmentation(transformers.DetrConfig(backbone_config=backbone, num_queries=10))
    inside = next(each for each in model.modules() if isinstance(each, transformers.ResNetBackbone))
    inside.load_state_dict(transformers.ResNetModel.from_pretrained(RESNET).state_dict())
    yield
    train(model(torch.randn(1, 3, 201, 267)).pred_masks)


def whisper():
    """Whisper's encoder, weights of openai/whisper-tiny, on 30 s: training, and inference under autocast."""
    model, features = transformers.WhisperModel.from_pretrained("openai/whisper-tiny"), torch.rand(1, 80, 3000) * 2 - 1
    yield
    train(model.encoder(features).last_hidden_state)
    with torch.no_grad(), torch.autocast("cpu", torch.float16):
        model.encoder(features)


def wav2vec2():
    """wav2vec2, weights of facebook/wav2vec2-base-960h, on 2 s: training, and inference under autocast."""
    model, sound = transformers.Wav2Vec2ForCTC.from_pretrained("facebook/wav2vec2-base-960h"), torch.randn(1, 32000)
    yield
    train(model(sound).logits)
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        model(sound)


def ddpm_unet():
    """A DDPM U-Net for 32x32 images, random weights: training."""
    model = diffusers.UNet2DModel(
        block_out_channels=(128, 256, 256, 256),
        down_block_types=("DownBlock2D", "AttnDownBlock2D", "DownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "UpBlock2D", "AttnUpBlock2D", "UpBlock2D"),
        downsample_padding=0,
    )
    yield
    train(model(torch.randn(2, 3, 32, 32), torch.tensor([10, 700])).sample)


def latent_unet():
    """A U-Net with three levels of Stable Diffusion's widths, random weights: inference on a 32x32 latent."""
    model = diffusers.UNet2DConditionModel(
        block_out_channels=(320, 640, 1280),
        down_block_types=("CrossAttnDownBlock2D", "CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=768,
        layers_per_block=1,
    )
    yield
    with torch.no_grad():
        model(torch.randn(1, 4, 32, 32), 500, torch.randn(1, 77, 768))


def vae():
    """A VAE with Stable Diffusion's widths, random weights: training at 64x64, and decoding to 24x24 in float16."""
    model = diffusers.AutoencoderKL(
        block_out_channels=(128, 256, 512, 512),
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        layers_per_block=2,
    )
    yield
    train(model(torch.randn(1, 3, 64, 64)).sample)
    with torch.no_grad():
        model.half().decode(torch.randn(1, 4, 3, 3).half())


def llama():
    """A two-layer Llama with grouped attention, random weights: a step of AdamW under autocast, and decoding."""
    sizes = {"hidden_size": 256, "intermediate_size": 688, "num_attention_heads": 8, "num_key_value_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=4000, num_hidden_layers=2, **sizes))
    tokens = torch.randint(4000, (2, 97))
    yield
    with torch.autocast("cpu", torch.bfloat16):
        loss = model(tokens, labels=tokens).loss
    loss.backward()
    torch.optim.AdamW(model.parameters()).step()
    with torch.no_grad():
        model(tokens[:, :1], past_key_values=model.eval()(tokens, use_cache=True).past_key_values)


MODELS = {model.__name__: model for model in (resnet, vit, detr, whisper, wav2vec2, ddpm_unet, latent_unet, vae, llama)}


def section(name):
    torch.manual_seed(0)
    steps = MODELS[name]()
    next(steps)  # each function yields once its model is built, which is no part of the suite
    with opconform.capture() as captured:
        next(steps, None)
    print(f"{name}: {captured.summary()}", flush=True)
    return "\n".join([f"# {name}: {MODELS[name].__doc__}", *captured.lines])


def main(names):
    if unknown := set(names) - set(MODELS):
        sys.exit(f"unknown model {min(unknown)!r}; choose from {', '.join(MODELS)}")
    versions = ", ".join(f"{each.__name__} {each.__version__}" for each in (torch, transformers, diffusers))
    top = f"{HEADER}\n# Captured on the CPU by scripts/capture_models.py, with {versions}. The inputs were noise."
    for name in names or MODELS:
        fresh = section(name)
        earlier = SUITE.read_text(encoding="utf-8").strip().split("\n\n")[1:] if SUITE.exists() else []
        sections = {text.removeprefix("# ").partition(":")[0]: text for text in earlier} | {name: fresh}
        kept = [sections[each] for each in MODELS if each in sections]
        SUITE.write_text("\n\n".join([top, *kept]) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main(sys.argv[1:])
