"""`samediff finetune`"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

import samediff
from samediff.cli.arguments import (
    Backend,
    BackendOption,
    Bgr,
    Deviation,
    Mean,
    Scores,
    Shapes,
    Size,
    Threads,
    TrustShapes,
    parsed_preprocessing,
)
from samediff.cli.commands.evaluate import examples_for, with_preprocessing
from samediff.cli.models import load_model
from samediff.cli.targets import MODEL_SUFFIXES, require_folder, require_target, save_model
from samediff.cli.teaching import Lesson, choose_weights, decoder_at, print_losses
from samediff.cli.terminal import counted, note, print_table, show, working
from samediff.core.dtypes import working_type
from samediff.core.errors import ArgumentError, FeedError, quoted
from samediff.language.folder import ModelFolder
from samediff.language.tuning.classifier import add_missing_head, labelled_records
from samediff.language.tuning.data_files import is_text_file
from samediff.language.tuning.saving import require_no_other_model, save_folder
from samediff.language.tuning.tuner import DEFAULT_RANK, DEFAULT_RATE
from samediff.training.adapters.editing import attach, initial_factors
from samediff.training.adapters.layers import layers_in
from samediff.training.classifiers.batch_size import (
    baked_batch_size,
    inputs_of,
    judged,
    with_dynamic_batch,
)
from samediff.training.classifiers.conventions import settled_for_tuning
from samediff.training.classifiers.datasets import Examples
from samediff.training.classifiers.head import (
    Head,
    class_count,
    class_scores,
    logits_behind,
    record_classes,
    recorded_classes,
)
from samediff.training.classifiers.preprocessing import METADATA_KEY, recorded
from samediff.training.listeners.checkpoints import CHECKPOINT_SECONDS
from samediff.training.state import TrainingState
from samediff.training.step.data_parallel import launched_ranks
from samediff.transforms.float_copies import make_float_copies
from samediff.transforms.weights import find_weights

_CHECKPOINT = ".checkpoint.samediff"
_BATCH_SIZE, _TEXT_BATCH_SIZE = 32, 4
_FULL_RATE, _CLIP_NORM = 2e-5, 1.0  # of a decoder
_WARM_UP_SHARE = 0.1
# A head that trains alone has nothing to forget, and far to go.
_RATE, _HEAD_RATE, _ADAPTER_RATE = 2e-4, 5e-3, 2e-3


def finetune(
    source: Annotated[
        str,
        typer.Argument(
            metavar="MODEL",
            help="A model's file or, for text, its folder or hf://owner/name.",
        ),
    ],
    data: Annotated[
        Path,
        typer.Argument(
            metavar="DATA",
            help="An .npz file, a folder with one of images per class, or .txt, .jsonl or .csv.",
        ),
    ],
    out: Annotated[
        Path,
        typer.Option("--out", "-o", metavar="OUT", help="The tuned file or, for text, folder."),
    ],
    epochs: Annotated[int, typer.Option(min=1, help="Passes over the data.")] = 5,
    batch_size: Annotated[
        int | None,
        typer.Option(min=1, help=f"By default {_BATCH_SIZE}; {_TEXT_BATCH_SIZE} for a decoder."),
    ] = None,
    learning_rate: Annotated[
        float | None,
        typer.Option(
            "--learning-rate",
            "--lr",
            min=0,
            help=f"AdamW's peak rate: by default {_RATE:g}; {_HEAD_RATE:g} with --head-only; "
            f"{_ADAPTER_RATE:g} with --lora. For a decoder {DEFAULT_RATE:g}; "
            f"{_FULL_RATE:g} with --full.",
        ),
    ] = None,
    validation: Annotated[
        float, typer.Option(min=0, max=0.9, help="The share of the data that is held out.")
    ] = 0.2,
    scores: Scores = None,
    head: Annotated[
        str | None, typer.Option(metavar="NAME", help="The last layer's weight, if not found.")
    ] = None,
    head_only: Annotated[bool, typer.Option("--head-only", help="Freeze all the rest.")] = False,
    lora: Annotated[
        int | None,
        typer.Option(
            min=1,
            metavar="RANK",
            help=f"Tune through low-rank adapters. For text, by default of rank {DEFAULT_RANK}.",
        ),
    ] = None,
    full: Annotated[
        bool, typer.Option("--full", help="For text, tune the weights themselves.")
    ] = False,
    max_length: Annotated[
        int | None, typer.Option(min=2, metavar="TOKENS", help="Cut longer texts to this.")
    ] = None,
    batch_statistics: Annotated[
        bool, typer.Option("--batch-statistics", help="Let batch norms follow the new data.")
    ] = False,
    mean: Mean = None,
    std: Deviation = None,
    size: Size = None,
    is_bgr: Bgr = None,
    shapes: Shapes = None,
    trust_shapes: TrustShapes = False,
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on from the checkpoint beside OUT, if any.")
    ] = False,
    logs: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Write TensorBoard events here.")
    ] = None,
    curves: Annotated[
        Path | None, typer.Option(metavar="FILE.png", help="Draw the training curves here.")
    ] = None,
    seed: Annotated[int, typer.Option(min=0, help="For the split, the order and the head.")] = 0,
    data_parallel: Annotated[
        bool, typer.Option(help="Under mpiexec or srun, the processes tune one model together.")
    ] = True,
    backend: BackendOption = Backend.compiled,
    threads: Threads = None,
) -> None:
    """Tune a classifier to the classes in a data set, or a language model to texts and chats."""
    # First, so that the others notice if this one fails.
    ranks = launched_ranks("pass --no-data-parallel") if data_parallel else None
    is_text = is_text_file(data)
    folder = ModelFolder.at(source) if is_text else None
    model = folder.graph_file if folder else Path(source)
    is_decoder = is_text and labelled_records(data) is None
    if folder and (is_decoder or out.suffix.lower() not in MODEL_SUFFIXES):
        checkpoint = require_folder(out, folder.root).with_suffix(f"{out.suffix}{_CHECKPOINT}")
        require_no_other_model(out, folder)
    else:
        require_target(out, MODEL_SUFFIXES, [model, data])
        checkpoint = out.with_suffix(_CHECKPOINT)
    require_target(checkpoint, (), [model, data])
    require_target(curves, (".png",), [model, data])
    ways = {"--head-only": head_only, "--lora": lora, "--full": full}
    if len(chosen := [flag for flag, is_given in ways.items() if is_given]) > 1:
        raise ArgumentError(f"{chosen[0]} leaves nothing for {chosen[1]} to decide. Choose one.")
    lora = DEFAULT_RANK if is_text and not chosen else lora
    listeners: list[samediff.Listener] = [samediff.TensorBoardListener(logs)] if logs else []
    if max_length and not is_text:
        raise ArgumentError(f"--max-length is for text, which {data} is not. Leave it out.")
    if is_decoder:
        others = {"--scores": scores, "--head": head, "--head-only": head_only, "--shape": shapes}
        others |= {"--mean": mean, "--std": std, "--size": size, "--bgr": is_bgr}
        others["--batch-statistics"] = batch_statistics
        for flag in (flag for flag, value in others.items() if value):
            raise ArgumentError(f"{flag} is for classifiers, and {data} has no labels.")
        pupil = decoder_at(model, threads, backend.value)
        lesson = Lesson.read(pupil, data, max_length, validation, seed)
        choose_weights(pupil, lora, seed)
        batch_size = batch_size or _TEXT_BATCH_SIZE
        peak = (DEFAULT_RATE if lora else _FULL_RATE) if learning_rate is None else learning_rate
        config = samediff.TrainingConfig(
            updater=_updater(peak, epochs * math.ceil(len(lesson.training) / batch_size)),
            clip_norm=_CLIP_NORM,
            data_parallel=data_parallel,
        )
        if resume and checkpoint.exists():
            note(f"Resuming from {checkpoint}")
        elif resume:
            note(f"There is no {checkpoint} yet, so training starts from the beginning")
        with _advising_to_resume(checkpoint):
            run = {"epochs": epochs, "batch_size": batch_size, "seed": seed, "resume": resume}
            history = pupil._tuner.fit(
                lesson.training, lesson.held_out, config, checkpoint, listeners, **run
            )
        if not (ranks and ranks.rank):
            with working(f"Writing {out}"):
                pupil.save(out)
            _finish(out, checkpoint, history, curves)
            print_losses(history)
        return
    batch_size = batch_size or _BATCH_SIZE
    graph = load_model(model, [scores] if scores else None, shapes, trust_shapes, backend, threads)
    graph.training_state = TrainingState()  # the schedule starts at 0, whatever the model has seen
    has_new_head = is_text and not scores and add_missing_head(graph)
    name = class_scores(graph, scores).name
    given = parsed_preprocessing(mean, std, size, is_bgr)
    examples = examples_for(graph[name], data, given, model, max_length)
    if len(examples.classes) < 2:
        raise FeedError(f"{data} has only the class {quoted(examples.classes)}. Give two or more.")
    if not is_text:
        examples = with_preprocessing(graph[name], examples, settled_for_tuning)
    training, held_out = examples.split(validation, seed)
    note(f"Holding out {len(held_out):,} for validation, and training on {len(training):,}")

    graph, baked, is_freed = _unbaked(graph, name, examples)
    logits = logits_behind(graph[name])
    _choose_weights(
        graph, _fitted_head(logits, head, examples, seed, has_new_head), head_only, lora
    )
    accumulation = math.ceil(batch_size / baked) if baked else 1
    updates = epochs * math.ceil(len(training) / (baked or batch_size) / accumulation)
    default_rate = _HEAD_RATE if head_only else _ADAPTER_RATE if lora else _RATE
    labels = graph.placeholder(graph.unused_name("labels"), (None,), "int64")
    rows = logits.reshape(-1, len(examples.classes)).cast_to(working_type(logits.dtype))
    config = graph.training_config = samediff.TrainingConfig(
        graph.loss.sparse_softmax_cross_entropy(rows, labels).mean(),
        _updater(default_rate if learning_rate is None else learning_rate, updates),
        accumulation=accumulation,
        batch_statistics=batch_statistics,
        data_parallel=data_parallel,
    )

    judged_on = held_out if held_out else training
    with working("Evaluating"):
        before = judged(logits, judged_on, examples.classes, batch_size).metrics()
    checkpoints = samediff.CheckpointListener(
        checkpoint, every_epochs=1, every_seconds=CHECKPOINT_SECONDS, trained_only=bool(lora)
    )
    if resume:
        _resume(graph, checkpoints)
        graph.training_config = config

    def feeds(part: Examples) -> dict[Any, Any]:
        part = part.padded(baked or 1)
        return {**part.inputs, labels: part.labels}

    with _advising_to_resume(checkpoint):
        history = graph.fit(
            feeds(training),
            epochs,
            baked or batch_size,
            seed=seed,
            validation=feeds(held_out) if held_out else None,
            evaluations=samediff.Evaluation(output=rows, labels=labels),
            listeners=[checkpoints, *listeners],
            resume=resume,
        )
    if ranks and ranks.rank:
        return
    if folder and out.suffix.lower() not in MODEL_SUFFIXES:
        save_folder(graph, folder, out, keep_signature=not (is_freed or shapes))
    else:
        save_model(graph, out, has_new_shapes=bool(is_freed or shapes))
    _finish(out, checkpoint, history, curves)
    with working("Evaluating"):
        after = judged(logits, judged_on, examples.classes, batch_size).metrics()
    show(f"On {counted(len(judged_on), 'held-out example' if held_out else 'training example')}:")
    table = [(metric, f"{before[metric]:.4f}", f"{after[metric]:.4f}") for metric in after]
    print_table([("", "before", "after"), *table])


def _updater(peak: float, updates: int) -> samediff.AdamW:
    decay = samediff.CosineSchedule(peak, updates)
    return samediff.AdamW(samediff.RampSchedule(decay, math.ceil(_WARM_UP_SHARE * updates)))


@contextmanager
def _advising_to_resume(checkpoint: Path) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        if checkpoint.expanduser().exists():
            note(f"Stopped. To go on from {checkpoint}, repeat the command with --resume.")
        raise


def _finish(out: Path, checkpoint: Path, history: samediff.History, curves: Path | None) -> None:
    note(f"Wrote {out}")
    checkpoint.expanduser().unlink(missing_ok=True)
    if curves:
        history.save_picture(curves)


def _unbaked(
    graph: samediff.SameDiff, scores: str, examples: Examples
) -> tuple[samediff.SameDiff, int | None, bool]:
    """The graph to train, the batch size that it insists on, and whether one was taken out."""
    if (baked := baked_batch_size(inputs_of(graph[scores]))) is None:
        return graph, None, False
    if (dynamic := with_dynamic_batch(graph, scores, examples)) is not None:
        note(f"Made the model's fixed batch size of {baked} dynamic")
        return dynamic, None, True
    note(f"The model only works on batches of {baked}, so gradients are accumulated")
    return graph, baked, False


def _fitted_head(
    logits: samediff.SDVariable, name: str | None, examples: Examples, seed: int, is_new: bool
) -> Head:
    graph, head, count = logits.graph, Head(logits, name), class_count(logits)
    wanted = len(examples.classes)
    if is_new:
        head.reset(wanted, seed)
        note(f"Head: {head.weight.name!r} is added to the mean of the hidden states")
    elif count == wanted and recorded_classes(graph) in (None, examples.classes):
        note(f"Head: {head.weight.name!r} is kept, with its {count} classes")
    else:
        head.reset(wanted, seed)
        note(f"Head: {head.weight.name!r} starts afresh, with {wanted} classes in place of {count}")
    record_classes(graph, examples.classes)
    if examples.preprocessing:
        examples.preprocessing.record_in(graph)
    return head


def _choose_weights(graph: samediff.SameDiff, head: Head, alone: bool, rank: int | None) -> None:
    if rank:  # a layer that gives integers takes an adapter only on a float copy
        adaptable = {layer.weight for layer in layers_in(graph)}
        make_float_copies(graph, set(find_weights(graph, with_codes=True)) - adaptable)
    if alone or rank:
        graph.convert_to_constants([x for x in graph.variables if x.weight])
    else:
        graph.make_trainable()
    graph.convert_to_variables(head.weights)
    if rank:
        layers = [x for x in layers_in(graph) if x.is_free and x.weight not in head.weights]
        attach(graph, initial_factors(layers, rank, None, seed=0))


def _resume(graph: samediff.SameDiff, checkpoints: samediff.CheckpointListener) -> None:
    if (path := checkpoints.latest) is None:
        note(f"There is no {checkpoints.path} yet, so training starts from the beginning")
        return
    saved = samediff.load(path)
    for key in (key for key in graph.metadata if not _has_same_entry(graph, saved, key)):
        raise ArgumentError(
            f"its {key} is {saved.metadata.get(key)}, but this run's is {graph.metadata[key]}. "
            "Repeat the first command, or leave out --resume.",
            str(path),
        )
    graph.resume_from(saved)
    state = graph.training_state
    note(f"Resuming after {counted(state.epoch, 'epoch')} and {counted(state.position, 'step')}")


def _has_same_entry(graph: samediff.SameDiff, saved: samediff.SameDiff, key: str) -> bool:
    if key == METADATA_KEY:  # a record may leave its defaults out
        return recorded(graph) == recorded(saved)
    return graph.metadata[key] == saved.metadata.get(key)
