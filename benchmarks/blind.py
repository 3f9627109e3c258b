"""Ten steps from timm, transformers and diffusers, for telling how far the speed carries. Never tune on these.

Each builder is as in `everyday.py`. Needs the `benchmarks` extra.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor, nn

from benchmarks.everyday import OwnLoss, text
from benchmarks.workloads import Workload


def _timm(name: str, batch: int, side: int) -> Workload:
    import timm

    return timm.create_model(name, num_classes=10), torch.randn(batch, 3, side, side), torch.randint(10, (batch,))


def roberta() -> Workload:
    import transformers

    config = transformers.RobertaConfig(num_hidden_layers=3)
    return OwnLoss(transformers.RobertaForMaskedLM(config)), text(config.vocab_size, 6, 128, "masked"), None


def qwen2() -> Workload:
    import transformers

    sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_attention_heads": 8, "num_key_value_heads": 2}
    config = transformers.Qwen2Config(vocab_size=32000, num_hidden_layers=4, use_cache=False, **sizes)
    return OwnLoss(transformers.Qwen2ForCausalLM(config)), text(32000, 4, 256, "answers"), None


def bart() -> Workload:
    import transformers

    heads = {"encoder_attention_heads": 8, "decoder_attention_heads": 8}
    sizes = {"encoder_layers": 2, "decoder_layers": 2, "encoder_ffn_dim": 2048, "decoder_ffn_dim": 2048}
    config = transformers.BartConfig(vocab_size=16000, d_model=512, use_cache=False, **heads, **sizes)
    return OwnLoss(transformers.BartForConditionalGeneration(config)), text(16000, 8, 128, "answers"), None


class Reconstruction(nn.Module):
    def __init__(self, model: nn.Module, **conditions: Tensor) -> None:
        super().__init__()
        self.model, self.conditions = model, conditions

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.mse_loss(self.model(x, **self.conditions).sample, x)


def autoencoder() -> Workload:
    import diffusers

    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 3, "up_block_types": ("UpDecoderBlock2D",) * 3}
    model = diffusers.AutoencoderKL(block_out_channels=(64, 128, 128), **blocks)
    return Reconstruction(model), torch.randn(4, 3, 64, 64), None


def dit() -> Workload:
    import diffusers

    model = diffusers.DiTTransformer2DModel(num_attention_heads=6, attention_head_dim=64, num_layers=6)
    conditions = {"timestep": torch.randint(1000, (8,)), "class_labels": torch.randint(1000, (8,))}
    return Reconstruction(model, **conditions), torch.randn(8, 4, 32, 32), None


_TIMM = {
    "resnest26d": (16, 128),
    "repvgg_a1": (16, 160),
    "tf_efficientnetv2_b0": (32, 128),
    "convnextv2_nano": (16, 128),
    "vit_small_patch16_224": (6, 224),
}
BLIND: dict[str, Callable[[], Workload]] = {
    **{name: functools.partial(_timm, name, *sizes) for name, sizes in _TIMM.items()},
    **{build.__name__: build for build in (roberta, qwen2, bart, autoencoder, dit)},
}

CRASHES = {("repvgg_a1", "channels-last")}  # stock PyTorch 2.16 segfaults in that backward pass, with AVX2
