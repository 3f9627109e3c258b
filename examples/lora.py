"""Fine-tune a chat model with LoRA through Hugging Face's Trainer, stock and converted, then reload it and generate.

It needs transformers, peft and accelerate: python examples/lora.py [--model NAME_OR_FOLDER]
"""

import argparse
import statistics
import tempfile
import time

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments, set_seed

import torch_backprop as tb

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=20)
options = parser.parse_args()
tokenizer = AutoTokenizer.from_pretrained(options.model)


def pretrained() -> torch.nn.Module:
    return AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)


def chat(n: int, answered: bool) -> dict[str, list[int]]:
    """The lesson is a manner of answering."""
    turns = [{"role": "user", "content": f"What is the derivative of x^{n}?"}]
    if answered:
        turns.append({"role": "assistant", "content": f"By the power rule, it is {n}x^{n - 1}. Onwards, backwards!"})
    return dict(tokenizer.apply_chat_template(turns, add_generation_prompt=not answered, return_dict=True))


def fine_tune(converted: bool, folder: str) -> list[float]:
    set_seed(0)
    model = get_peft_model(pretrained(), LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"))
    if converted:
        tb.convert(model)  # the only change
    lessons = [{**(each := chat(n, answered=True)), "labels": each["input_ids"]} for n in range(21, 61)]
    arguments = TrainingArguments(
        folder,
        max_steps=options.steps,
        per_device_train_batch_size=4,
        learning_rate=2e-3,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
    )
    trainer = Trainer(model, arguments, train_dataset=lessons)
    trainer.train()
    trainer.save_model()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


with tempfile.TemporaryDirectory() as folder:
    stock_losses, our_losses = fine_tune(False, folder), fine_tune(True, folder)
    stock_model, our_model = (PeftModel.from_pretrained(pretrained(), folder).eval() for _ in range(2))
    tb.convert(our_model)  # both have the weights that the converted model learnt

gap = max(abs(ours - stock) for ours, stock in zip(our_losses, stock_losses, strict=True))
print(f"The loss fell from {our_losses[0]:.4f} to {our_losses[-1]:.4f}, never more than {gap:.1e} from PyTorch's.")

prompt, speeds = torch.tensor([chat(7, answered=False)["input_ids"]]), []
for _ in range(15):
    seconds = []
    for model in (stock_model, our_model):
        start = time.perf_counter()
        reply = model.generate(prompt, min_new_tokens=16, max_new_tokens=16, do_sample=False)
        seconds.append(time.perf_counter() - start)
    speeds.append(seconds[0] / seconds[1])
print(tokenizer.decode(reply[0, prompt.shape[1] :], skip_special_tokens=True))
print(f"Converted, it generates at {statistics.median(speeds):.2f} times PyTorch's speed.")
