"""Other libraries treat a converted model as they treat a stock one, whichever comes first."""

import copy
import inspect
import io

import lightning
import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from accelerate import Accelerator
from accelerate.hooks import ModelHook, add_hook_to_module, remove_hook_from_module
from accelerate.state import AcceleratorState
from captum.attr import DeepLift, GuidedBackprop, IntegratedGradients, LayerGradCam
from opacus import GradSampleModule
from opacus.validators import ModuleValidator
from torch import nn
from torch.ao import quantization
from torch.nn.utils import prune
from torch.nn.utils._per_sample_grad import call_for_per_sample_grads

import torch_backprop as tb
from tests.helpers import Call, assert_all_near, assert_near, our_nodes, run

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")

ORDERS = {
    "convert first": lambda tool, model: tool(tb.convert(model)),
    "convert last": lambda tool, model: tb.convert(tool(model)),
}
either_order = pytest.mark.parametrize("order", ORDERS.values(), ids=ORDERS)


def cnn():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(4), nn.Flatten(), nn.Linear(1024, 5)
    return nn.Sequential(*layers)


def images():
    return torch.randn(8, 3, 32, 32, generator=torch.Generator().manual_seed(1))


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = nn.Linear(8, 4)

    def forward(self, x, labels=None):
        return F.cross_entropy(self.layer(x), torch.arange(4) if labels is None else labels)


def names(loss):
    return sorted(type(node).__name__.removesuffix("FunctionBackward") for node in our_nodes(loss))


@pytest.fixture
def accelerator():
    yield Accelerator(cpu=True, mixed_precision="bf16")
    AcceleratorState._reset_state(reset_partial_state=True)


@either_order
def test_accelerate_prepares_a_model(order, accelerator):
    model, x = order(accelerator.prepare, Classifier()), torch.randn(4, 8)
    assert names(model(x)) == ["CrossEntropy", "Linear"]
    assert_near(model(x), accelerator.prepare(Classifier())(x), 1e-2)
    assert list(inspect.signature(model.forward).parameters) == ["x", "labels"]
    assert names(tb.revert(model)(x)) == []
    assert names(tb.convert(model)(x)) == ["CrossEntropy", "Linear"]


def test_a_prepared_model_is_copied_unwrapped_and_pickled(accelerator):
    model, x = accelerator.prepare(tb.convert(Classifier())), torch.randn(4, 8)
    nn.init.zeros_((other := copy.deepcopy(model)).layer.weight)
    assert other(x) != model(x)
    torch.save(accelerator.unwrap_model(model, keep_fp32_wrapper=False), stream := io.BytesIO())
    for each in (model, torch.load(io.BytesIO(stream.getvalue()), weights_only=False)):
        assert names(each(x)) == ["CrossEntropy", "Linear"]
        assert_near(each(x), Classifier()(x))


@either_order
def test_accelerates_hooks(order):
    class Doubling(ModelHook):
        def post_forward(self, module, output):
            return output + output

    model, x = order(lambda model: add_hook_to_module(model, Doubling()), Classifier()), torch.randn(4, 8)
    assert {"CrossEntropy", "Linear"} <= set(names(model(x)))
    assert_near(model(x), 2 * Classifier()(x))
    assert names(tb.revert(model)(x)) == []
    assert_near(model(x), 2 * Classifier()(x))
    assert_near(remove_hook_from_module(model)(x), Classifier()(x))


def test_a_rule_applies_once_however_often_forward_is_wrapped():
    model, x = nn.Linear(3, 3), torch.randn(2, 3, requires_grad=True)
    (true,) = torch.autograd.grad(model(x).sum(), x)
    with tb.use_rule(model, tb.rules.GradientReversal(2.0), where=model):
        tb.convert(add_hook_to_module(model, ModelHook()))
        assert_near(torch.autograd.grad(model(x).sum(), x)[0], -2 * true)
    assert_near(torch.autograd.grad(model(x).sum(), x)[0], true)


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=64, num_key_value_heads=2, **sizes))


def with_lora(model):
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", modules_to_save=["norm"]))


def trained(model, folder, checkpointing):
    ids, ran = torch.randint(64, (8, 12), generator=torch.Generator().manual_seed(0)), []
    model.register_forward_hook(lambda _, __, output: ran.append(names(output.loss)) if output.loss else None)
    options = {"max_steps": 3, "per_device_train_batch_size": 4, "logging_steps": 1, "learning_rate": 1e-2}
    options |= {"gradient_checkpointing": checkpointing, "use_cpu": True, "report_to": [], "disable_tqdm": True}
    data = [{"input_ids": row, "labels": row, "unused": "text"} for row in ids]
    trainer = transformers.Trainer(model, transformers.TrainingArguments(folder, **options), train_dataset=data)
    trainer.train()
    return torch.tensor([entry["loss"] for entry in trainer.state.log_history[:-1]]), set(ran[-1])


@either_order
@pytest.mark.parametrize("checkpointing", [False, True])
def test_trainer_with_lora(order, checkpointing, tmp_path):
    model, prompt = order(with_lora, llama()), torch.arange(3, 9)[None]
    (got, ours), (want, none) = (trained(each, tmp_path, checkpointing) for each in (model, with_lora(llama())))
    assert_near(got, want)
    assert {"Linear", "Attention", "CrossEntropy", "SiLU"} <= ours
    assert not none
    model.save_pretrained(tmp_path / "adapter")
    loaded = peft.PeftModel.from_pretrained(llama(), tmp_path / "adapter")
    texts = [each.eval().generate(prompt, max_new_tokens=5) for each in (model, loaded, model.merge_and_unload())]
    assert texts[0].tolist() == texts[1].tolist() == texts[2].tolist()


def test_lightning_trains_and_saves_a_converted_module(tmp_path):
    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.classifier, self.ran = Classifier(), []

        def forward(self, x):
            return 2 * self.classifier(x)

        def training_step(self, x):
            self.ran = names(loss := self.forward(x))
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    batches, tasks = list(torch.randn(3, 4, 8)), (tb.convert(Task()), Task())
    for task in tasks:
        trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", logger=False, default_root_dir=tmp_path)
        trainer.fit(task, torch.utils.data.DataLoader(batches, batch_size=None))
        assert_near(
            Task.load_from_checkpoint(trainer.checkpoint_callback.best_model_path)(batches[0]), task(batches[0])
        )
    assert [task.ran for task in tasks] == [["CrossEntropy", "Linear", "Multiply"], []]
    assert_all_near(*(list(task.parameters()) for task in tasks))


@either_order
def test_opacus_gives_the_same_per_sample_gradients(order):
    models = order(GradSampleModule, cnn()), GradSampleModule(cnn())
    losses = [model(images()).square().mean() for model in models]
    assert "Conv" in names(losses[0])
    torch.autograd.backward(losses)
    assert_all_near(*([each.grad_sample for each in model.parameters()] for model in models))


def test_pytorchs_own_per_sample_gradients():
    models = tb.convert(cnn()), cnn()
    for model in models:
        call_for_per_sample_grads(model)(images()).sum().backward()
    assert_all_near(*([each.grad_sample for each in model.parameters()] for model in models))


def test_opacus_refuses_and_replaces_batch_norm():
    model = tb.convert(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4, track_running_stats=False)))
    assert not ModuleValidator.is_valid(model)
    assert names(ModuleValidator.fix(model)(torch.randn(3, 4))) == ["GroupNorm", "Linear"]


@pytest.mark.parametrize(
    "method",
    [
        lambda model, x: DeepLift(model).attribute(x, x.flip(0), target=1),
        lambda model, x: GuidedBackprop(model).attribute(x, target=1),
        lambda model, x: IntegratedGradients(model).attribute(x, target=1, n_steps=3),
        lambda model, x: LayerGradCam(model, model[1]).attribute(x, target=1),
    ],
)
def test_captum_gives_the_same_attributions(method):
    model, ran = tb.convert(cnn().eval()), []
    model.register_forward_hook(lambda _, __, y: ran.extend(names(y)))
    assert_near(method(model, images()), method(cnn().eval(), images()), 1e-3)
    assert "Conv" in ran


def statically_quantised(model):
    model = quantization.QuantWrapper(quantization.fuse_modules(model.eval(), [["0", "1"]]))
    model.qconfig = quantization.default_qconfig
    (model := quantization.prepare(model))(images())
    return quantization.convert(model)


@either_order
@pytest.mark.parametrize("tool", [quantization.quantize_dynamic, statically_quantised])
def test_quantisation(order, tool):
    model, stock = order(tool, cnn()), tool(cnn())
    assert [type(each) for each in model.modules()] == [type(each) for each in stock.modules()]
    assert any("quantized" in type(each).__module__ for each in model.modules())
    assert_near(model(images()), stock(images()), 1e-2)


@either_order
def test_pruning(order):
    def pruned(model):
        prune.l1_unstructured(model[0], "weight", 0.5)
        return model

    assert_all_near(run(order(pruned, cnn()), images(), ours=True), run(pruned(cnn()), images(), ours=False))


@either_order
def test_data_parallel(order):
    if torch.cuda.is_available():
        pytest.skip("DataParallel would move the model")
    assert_all_near(run(order(nn.DataParallel, cnn()), images(), ours=True), run(cnn(), images(), ours=False))


@pytest.mark.parametrize("rule", [None, tb.rules.FeedbackAlignment()])
def test_a_replica_runs_on_its_own_weights(rule):
    layer, x = tb.convert(nn.Linear(4, 4, bias=False)), torch.randn(2, 4, requires_grad=True)
    rule and tb.use_rule(layer, rule)
    replica = layer._replicate_for_data_parallel()
    replica.weight, replica.bias = torch.zeros(4, 4, requires_grad=True), None
    y = replica(x)
    assert names(y) == ["Linear"]
    assert not y.any()
    assert_near(torch.autograd.grad(y.sum(), x)[0], torch.autograd.grad(layer(x).sum(), x)[0] * bool(rule))


def test_functional_call_and_stacked_models():
    model, x = tb.convert(Call(lambda m, x: m.layer(x).tanh(), layer=nn.Linear(3, 3))), torch.randn(2, 3)
    parameters, _ = torch.func.stack_module_state([model, other := copy.deepcopy(model)])
    stateless = copy.deepcopy(model).to("meta")
    ys = torch.vmap(lambda each: torch.func.functional_call(stateless, each, x))(parameters)
    assert_near(ys, torch.stack([model(x), other(x)]))
