"""The command line. Results go to stdout; progress, warnings and errors to stderr."""

import io
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Annotated

import typer

from samediff import __version__
from samediff.cli.commands.bench import bench
from samediff.cli.commands.convert import convert
from samediff.cli.commands.demo import demo
from samediff.cli.commands.diff import diff
from samediff.cli.commands.evaluate import evaluate
from samediff.cli.commands.exec import execute
from samediff.cli.commands.finetune import finetune
from samediff.cli.commands.generate import generate
from samediff.cli.commands.inspect import inspect
from samediff.cli.commands.quantize import quantize
from samediff.cli.commands.run import run
from samediff.cli.commands.saliency import saliency
from samediff.cli.commands.view import view
from samediff.cli.exit_status import STATUSES, exiting
from samediff.cli.terminal import examples, note

app = typer.Typer(
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog=examples(
        "demo",
        "inspect model.onnx",
        "run model.onnx --input x=batch.npy",
        "finetune resnet18.onnx photos/ -o tuned.onnx",
    )
    + f"\n\n{STATUSES}",
)

_COMMANDS: dict[Callable[..., int | None], list[str]] = {
    demo: ["demo", "demo --keep models/"],
    inspect: ["inspect model.onnx --weights", "inspect model.onnx --shape x=1,3,224,224 --json"],
    view: ["view model.onnx -o model.html", "view model.onnx --input x=batch.npy"],
    run: [
        "run model.onnx --input x=batch.npy --save outputs.npz",
        "run tuned.onnx --input photo.jpg",
    ],
    generate: [
        'generate hf://HuggingFaceTB/SmolLM2-135M-Instruct "Name three rivers."',
        "generate tuned/ --temperature 0.7",
    ],
    bench: [
        "bench model.onnx --shape x=8,3,224,224",
        "bench model.onnx --input x=batch.npy --kernels --trace trace.json",
    ],
    convert: [
        "convert frozen.pb model.onnx --output logits --shape input=batch,224,224,3",
        "convert model.onnx gradients.onnx --gradients",
    ],
    diff: [
        "diff model.onnx optimised.onnx --input x=batch.npy",
        "diff model.onnx --backend reference,compiled",
        "diff model.onnx --precision float64,float32",
    ],
    saliency: [
        "saliency resnet18.onnx photo.jpg -o why.png",
        "saliency tuned.onnx photo.jpg -o why.png --class cat --mean 0.5 --std 0.5",
    ],
    finetune: [
        "finetune resnet18.onnx photos/ -o tuned.onnx",
        "finetune model.onnx data.npz -o tuned.onnx --epochs 10 --resume",
        "finetune smollm/ chats.jsonl -o tuned/",
    ],
    quantize: [
        "quantize resnet18.onnx photos/ -o small.onnx",
        "quantize model.onnx inputs.npz -o small.onnx",
        "quantize smollm/ text.txt -o small/ --bits 4",
    ],
    evaluate: ["evaluate tuned.onnx test-photos/", "evaluate model.onnx data.npz --json"],
}
for _command, _examples in _COMMANDS.items():
    app.command(epilog=examples(*_examples))(exiting(_command, 2 if _command is diff else 1))
app.command(
    "exec",
    epilog=examples("exec app.py --port 8000", "exec -m piper --model voice.onnx"),
    context_settings={"allow_interspersed_args": False},  # what follows the script is its own
)(exiting(execute))


def _show_version(is_asked: bool) -> None:
    if is_asked:
        print(f"samediff {__version__}")
        raise typer.Exit


@app.callback()
def _samediff(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Run, inspect, compare, convert, fine-tune and quantise ONNX, TensorFlow and ND4J models."""


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command line, and exit with one of the statuses that `--help` lists."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name may be in any script
        sys.stdout.reconfigure(errors="backslashreplace")
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: note(f"Warning: {message}")
        app(arguments, prog_name="samediff")
