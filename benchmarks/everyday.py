"""Ten training steps on models that people download and train, unmodified and with random weights.

Each builder returns (model, inputs, targets), as in `workloads.py`. Where targets is None the model returns its own
loss, as Hugging Face models do when they are given `labels`. Needs `transformers` and `peft`.
"""

import torch
import torchvision
from torch import Tensor, nn

from benchmarks.workloads import Workload


def _vision(name: str, batch: int, side: int) -> Workload:
    model = torchvision.models.get_model(name, num_classes=10)
    return model, torch.randn(batch, 3, side, side), torch.randint(10, (batch,))


def resnet50_160() -> Workload:
    return _vision("resnet50", 16, 160)


def mobilenet_v3() -> Workload:
    return _vision("mobilenet_v3_large", 32, 160)


def efficientnet_b0() -> Workload:
    return _vision("efficientnet_b0", 32, 128)


def densenet121() -> Workload:
    return _vision("densenet121", 16, 128)


def regnet_y() -> Workload:
    return _vision("regnet_y_400mf", 32, 160)


def convnext_tiny() -> Workload:
    return _vision("convnext_tiny", 16, 128)


class OwnLoss(nn.Module):
    """Calls a language model the way `transformers.Trainer` does."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model.train()

    def forward(self, batch: Tensor) -> Tensor:
        tokens, mask, labels = batch
        return self.model(input_ids=tokens, attention_mask=mask, labels=labels).loss


def text(vocabulary: int, batch: int, length: int, kind: str = "packed") -> Tensor:
    """Tokens, attention mask and labels.

    "packed" has a label everywhere, as in pre-training. The others are padded on the right, from lengths spread evenly
    between 30% and 100%. "answers" leaves the first third of each text unlabelled, as a prompt. "masked" labels 15%.
    """
    tokens, places = torch.randint(3, vocabulary, (batch, length)), torch.arange(length)
    lengths = torch.linspace(1 if kind == "packed" else 0.3, 1, batch)[:, None] * length
    mask = places < lengths
    labelled = {"packed": mask, "answers": places >= lengths / 3, "masked": torch.rand(batch, length) < 0.15}[kind]
    return torch.stack([tokens * mask, mask.long(), tokens.masked_fill(~(labelled & mask), -100)])


def _llama() -> nn.Module:
    """SmolLM2-135M's shape, with 8 of its 30 layers."""
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=49152,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=8,
        num_attention_heads=9,
        num_key_value_heads=3,
        tie_word_embeddings=True,
        use_cache=False,
    )
    return transformers.LlamaForCausalLM(config)


def llama() -> Workload:
    return OwnLoss(_llama()), text(49152, 4, 512), None


def llama_lora() -> Workload:
    import peft

    config = peft.LoraConfig(r=16, target_modules="all-linear", lora_dropout=0.05, init_lora_weights=False)
    return OwnLoss(peft.get_peft_model(_llama(), config)), text(49152, 4, 512, "answers"), None


def gpt2() -> Workload:
    import transformers

    config = transformers.GPT2Config(n_layer=4, use_cache=False)
    return OwnLoss(transformers.GPT2LMHeadModel(config)), text(50257, 4, 256), None


def bert() -> Workload:
    import transformers

    config = transformers.BertConfig(num_hidden_layers=4)
    return OwnLoss(transformers.BertForMaskedLM(config)), text(30522, 8, 128, "masked"), None


_VISION = (resnet50_160, mobilenet_v3, efficientnet_b0, densenet121, regnet_y, convnext_tiny)
EVERYDAY = {build.__name__: build for build in (*_VISION, llama, llama_lora, gpt2, bert)}
