"""What is timed: the tables of docs/performance.md, by name."""

from benchmarks.adversarial import WganGp
from benchmarks.language import Generation, LoraStep
from benchmarks.published import PUBLISHED
from benchmarks.quantized import Narrowed
from benchmarks.quantizing import EIGHT_BITS, Accuracy, four_bits
from benchmarks.racing import Race
from benchmarks.scaling import AnyBatch, Run, Scaling
from benchmarks.single_ops import single_ops
from benchmarks.starting import Starting
from benchmarks.trees import Trees
from benchmarks.whole_networks import FineTuning, Inference, Training

_IMAGE, _CROPS = (1, 3, 224, 224), (16, 3, 128, 128)


def _named(*workloads):
    return {workload.name: workload for workload in workloads}


_INFERENCE = _named(
    Inference("3-D U-Net, 1", "unet", (1, 1, 48, 48, 48)),
    Inference("AlexNet, 8", "alexnet", (8, 3, 224, 224)),
    Inference("ResNet-18, 1", "resnet18", _IMAGE),
    Inference("ResNet-50, 1", "resnet50", _IMAGE),
    Inference("Transformer encoder, 1", "encoder", (1, 128, 384)),
    Inference("MobileNetV2, 1", "mobilenet", _IMAGE),
)
_SMALL = _named(
    Inference("Three-layer MLP, 1", "mlp", (1, 32)),
    Inference("LeNet, 1", "lenet", (1, 1, 28, 28)),
)
_TRAINING = _named(
    Training("Three-layer MLP, 64", "mlp", (64, 32), (64, 4)),
    Training("3-D U-Net, 2", "unet", (2, 1, 32, 32, 32), (2, 2, 32, 32, 32)),
    Training("LeNet, 64", "lenet", (64, 1, 28, 28), (64, 10)),
    Training("ResNet-18, 16", "resnet18", _CROPS, (16, 1000)),
    Training("LSTM of 200 steps, 32", "lstm", (200, 32, 32), (200, 32, 10)),
    Training("Transformer encoder, 8", "encoder", (8, 128, 384), (8, 128, 384)),
) | {"minilm": FineTuning("MiniLM, four steps of 8", batch_size=8, lengths=(19, 64, 33, 48))}
_TRAINING |= {
    "wgan-points": WganGp("WGAN-GP on points, 64", 64, (16, 128, 128, 2), (2, 128, 128, 1)),
    "wgan-digits": WganGp("WGAN-GP on digits, 64", 64, (100, 256, 512, 784), (784, 512, 256, 1)),
}
_NARROWED = {
    f"{name}/{form.lower()}": Narrowed(_INFERENCE[name], form)
    for name, form in [
        *((name, "QDQ") for name in ("resnet18", "resnet50", "mobilenet", "encoder")),
        ("resnet18", "QOperator"),
        ("resnet18", "float16"),
    ]
}
_STARTING = {
    "resnet50": Starting("ResNet-50", _INFERENCE["resnet50"], "onnxruntime"),
    "minilm": Starting("MiniLM", PUBLISHED["minilm"], "onnxruntime"),
    "piper": Starting("Piper", PUBLISHED["piper"], "onnxruntime"),
    "resnet18": Starting("Training ResNet-18", _TRAINING["resnet18"], "torch"),
}
_TREES = {"forest": Trees("Random forest", False), "boosted": Trees("Gradient boosting", True)}


def tables(smollm_folders):
    forms = {folder.resolve().name: folder.resolve() for folder in smollm_folders}
    return {
        "infer": Race("Network and batch", _INFERENCE),
        "small": Race("Network and batch", _SMALL),
        "published": Race("Model", PUBLISHED),
        "quantized": Race("Network, batch and form", _NARROWED),
        "quantize": Accuracy(EIGHT_BITS | four_bits(forms.values())),
        "trees": Race("Model", _TREES),
        "generate": Race(
            "Export and work", {name: Generation(f) for name, f in forms.items()}, shows_memory=True
        ),
        "train": Race("Network and batch", _TRAINING, shows_memory=True),
        "lora": Race("Export", {name: LoraStep(f) for name, f in forms.items()}, shows_memory=True),
        "start": Race("Model and code cache", _STARTING, shows_memory=True, shows_mean=False),
        "forward": Race("Op", single_ops(backward=False), shows_bandwidth=True),
        "backward": Race("Op", single_ops(backward=True), shows_bandwidth=True),
        "ranks": Scaling(
            _named(AnyBatch(**vars(_TRAINING["resnet18"]))),
            [Run(batch, ranks, threads=1) for batch in (16, 32) for ranks in (1, 2)],
        ),
        "recompute": Scaling(
            _named(AnyBatch(**vars(_TRAINING["encoder"]))),
            [Run(batch, recompute=recompute) for batch in (4, 40) for recompute in (False, True)],
        ),
    }
