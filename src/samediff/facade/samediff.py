"""`SameDiff`: the public names, each of which hands its work to a part."""

from __future__ import annotations

import dataclasses
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from samediff.backends.allocation import making_room_for
from samediff.backends.feeds import Feeds, require_mapping
from samediff.backends.options import BackendName, Options, Precision
from samediff.backends.plan import Plan
from samediff.core.dtypes import FLOAT64, Array, DataTypeLike, as_dtype
from samediff.core.errors import ArgumentError, SameDiffError, some_quoted
from samediff.core.text import printable
from samediff.core.types import ABSENT
from samediff.facade.differentiating import Differentiator
from samediff.facade.functions import GRAD, Inputs, SubFunctions, invoked
from samediff.facade.nd4j_names import Nd4jNames
from samediff.facade.running import (
    References,
    Runner,
    are_batches,
    as_list,
    joined_batches,
    names_of,
)
from samediff.facade.saving import Files
from samediff.facade.trainers import Trainer, Trainers
from samediff.facade.training import listed
from samediff.graph.editing import decides_shapes
from samediff.graph.graph import Graph, Reference
from samediff.graph.handle import WeakHandle
from samediff.graph.summary import summary
from samediff.graph.variable import Node, SDVariable, VariableType
from samediff.ops.builder import Builder
from samediff.training.adapters.editing import adapters_in, add_adapters, merge_adapters
from samediff.transforms.finite_differences import Tolerance
from samediff.transforms.float_copies import make_float_copies
from samediff.transforms.named_gradients import Derivative
from samediff.transforms.retyping import convert_data_types, float_sources
from samediff.transforms.weights import find_weights

if TYPE_CHECKING:
    from samediff.quantizing.quantizer import Progress
    from samediff.quantizing.report import Report
    from samediff.training.config import TrainingConfig
    from samediff.training.data import Data
    from samediff.training.evaluation.base import Evaluator
    from samediff.training.history import History
    from samediff.training.listeners.base import Listener
    from samediff.training.state import TrainingState

_PARTS = ("_runner", "_trainers", "_trainer", "_differentiator", "_files")


class SameDiff(Nd4jNames, Builder):
    """A graph that can be built, run, differentiated, edited, trained and saved.

    `backend` is "compiled" (machine code) or "reference" (NumPy). `threads` defaults to the cores
    that the process may use. `precision` permits faster, coarser products where the CPU has them.
    """

    def __init__(
        self,
        *,
        backend: BackendName = "compiled",
        threads: int | None = None,
        precision: Precision = "float32",
        device: str = "cpu",
    ) -> None:
        options = Options(backend, threads, precision, device)  # refused before there is a handle
        super().__init__()
        self.handle = WeakHandle(self)
        self._functions = SubFunctions()
        self._make_parts(options)

    def _make_parts(self, options: Options, first_run: int = 0) -> None:
        self._runner = runner = Runner(self, options, first_run)
        self._trainers = Trainers(self, runner)
        self._trainer = trainer = self._trainers.own
        self._differentiator = Differentiator(self, runner, trainer.default_losses)
        self._files = Files(self, runner, self._differentiator, self._trainers)

    # Running

    @cached_property
    def listeners(self) -> list[Listener]:
        """The listeners of every operation in which they are active, besides a call's own."""
        return []

    def output(
        self,
        feeds: Feeds | Iterable[Feeds] | None = None,
        outputs: References | None = None,
        *,
        training: bool = False,
    ) -> dict[str, Array]:
        """Compute `outputs` (by default the graph's), keyed by the names as they were asked for.

        Given batches of feeds, it joins the results along their first axis. A computed tensor may
        be fed too. With `training`, dropout and batch norm work as in a step, but store nothing.
        """
        # Small models spend as long here as in their kernels, so a repeated call takes few steps.
        runner = self._runner
        programs = runner.latest_programs
        if (
            type(feeds) is dict
            and (version := self.version) == programs.version
            and not (self.listeners or training)
        ):
            wanted = self._position if outputs is None else (outputs := tuple(as_list(outputs)))
            if call := programs.shortcuts.get((wanted, *feeds)):
                names, executable, keys = call
                try:
                    results = executable([*map(feeds.__getitem__, keys)], next(runner.run_numbers))
                    return {names[0]: results[0]} if len(names) == 1 else dict(zip(names, results))
                except SameDiffError:
                    if version == self.version:  # else an edit by another thread may be the cause
                        raise
        if isinstance(feeds, Iterable) and are_batches(feeds):
            outputs = None if outputs is None else as_list(outputs)
            return joined_batches(
                [self.output(require_mapping(each), outputs, training=training) for each in feeds]
            )
        feeds = require_mapping({} if feeds is None else feeds)
        if not self.listeners:
            return runner.compute(feeds, outputs, training)
        with self._trainer.observed("inference", self.listeners, training) as compute:
            return compute(feeds, runner.default_outputs() if outputs is None else as_list(outputs))

    def output_single(
        self, feeds: Feeds | None = None, output: Reference | None = None, *, training: bool = False
    ) -> Array:
        """One output, by default the graph's only one."""
        wanted = self._runner.default_outputs() if output is None else [output]
        if len(wanted) != 1:
            found = some_quoted(names_of(wanted)) or "none"
            raise ArgumentError(f"the graph's outputs are {found}. Name the one to compute.")
        return self.output(feeds, wanted, training=training).popitem()[1]

    def output_all(self, feeds: Feeds | None = None) -> dict[str, Array]:
        """The value of every variable."""
        return self.output(feeds, [x for x in self.variables if x.type != ABSENT])

    def output_batches(
        self, batches: Iterable[Feeds], outputs: References | None = None
    ) -> list[dict[str, Array]]:
        """`output` for each batch of feeds."""
        wanted = None if outputs is None else as_list(outputs)
        return [self.output(require_mapping(feeds), wanted) for feeds in batches]

    def explain(self, feeds: Feeds | None = None, outputs: References | None = None) -> Plan:
        """The compiled plan for these feeds: its kernels and host steps, and the time of each."""
        wanted = self.outputs if outputs is None else self.resolve(outputs)
        return self._runner.explain(require_mapping({} if feeds is None else feeds), wanted)

    def drop_programs(self) -> None:
        self._runner.drop_programs()

    # Differentiating

    def calculate_gradients(
        self,
        feeds: Feeds | None,
        wrt: References,
        loss: References | None = None,
        cotangents: Feeds | None = None,
        *,
        training: bool = False,
    ) -> dict[str, Array]:
        """The gradient of `loss` for each of `wrt`. A loss that is no scalar is summed.

        `cotangents` maps outputs to arrays, and adds the gradient of sum(output * cotangent).
        With neither, the loss is the graph's own. `feeds` and `training` are as for `output`.
        """
        return self.calculate_gradients_and_outputs(
            feeds, wrt, (), loss, cotangents, training=training
        )[0]

    def calculate_gradients_and_outputs(
        self,
        feeds: Feeds | None,
        wrt: References,
        outputs: References | None = None,
        loss: References | None = None,
        cotangents: Feeds | None = None,
        *,
        training: bool = False,
    ) -> tuple[dict[str, Array], dict[str, Array]]:
        """What `calculate_gradients` and `output` give, from one pass."""
        wrt, outputs = as_list(wrt), self.outputs if outputs is None else as_list(outputs)
        arrays = iter(
            self._differentiator.differentiate(feeds, wrt, loss, cotangents, outputs, training)
        )
        return dict(zip(names_of(wrt), arrays)), dict(zip(names_of(outputs), arrays))

    def grad(
        self,
        loss: References | None,
        wrt: References,
        cotangents: Feeds | Sequence[Any] | None = None,
        *,
        per_example: bool | References = False,
    ) -> list[SDVariable]:
        """Add the gradients of `loss` (None for the graph's own) as variables named `<name>-grad`.

        After an edit, they are those of the edited graph. `cotangents` are variables or arrays: a
        list with one to weight each loss, or a mapping as `calculate_gradients` takes.

        With `per_example`, each example is run as a batch of one, and the gradients are stacked.
        It lists the placeholders with examples along their first axis, or is True for all.
        """
        return self._differentiator.grad(loss, wrt, cotangents, per_example)

    def jvp(
        self, outputs: References, wrt: References, tangents: Sequence[Any]
    ) -> list[SDVariable]:
        """Forward mode: add how fast each output changes as `wrt` move along `tangents`."""
        return self._differentiator.jvp(outputs, wrt, tangents)

    def jacobian(self, y: Reference, x: Reference, *, per_example: bool = False) -> SDVariable:
        """Add the derivative of each element of `y` for each of `x`, shaped y.shape + x.shape.

        `per_example` says that their first axes hold examples that do not affect each other.
        The result then has that axis only once.
        """
        wrt = [self[x]]
        wanted = Derivative("jacobian", [self[y]], wrt, batched=wrt if per_example else ())
        return self._differentiator.add(wanted)[0]

    def hessian(
        self, loss: References | None, x: Reference, *, per_example: bool = False
    ) -> SDVariable:
        """Add the `jacobian` of the gradient of `loss`, shaped x.shape + x.shape."""
        losses = self._trainer.default_losses() if loss is None else self.resolve(loss)
        wrt = [self[x]]
        wanted = Derivative("hessian", losses, wrt, batched=wrt if per_example else ())
        return self._differentiator.add(wanted)[0]

    def check_gradients(
        self,
        feeds: Feeds | None = None,
        wrt: References | None = None,
        loss: References | None = None,
        *,
        step: float = 1e-5,
        max_relative_error: float = 1e-5,
        min_absolute_error: float = 1e-6,
        max_elements: int | None = None,
    ) -> bool:
        """True if gradients match central differences; else a `GradientError` says where not.

        It works on a float64 copy. `wrt` defaults to the float variables and placeholders that the
        loss reads. `max_elements` limits how many elements of each are tried.
        """
        losses = self._trainer.default_losses() if loss is None else self.resolve(loss)
        wide = self.dup()
        wide.convert_data_types(dict.fromkeys(float_sources(wide), FLOAT64))
        wide._runner.run_numbers = itertools.count(0, 0)  # random ops must draw the same each time
        tolerance = Tolerance(step, max_relative_error, min_absolute_error, max_elements)
        self._differentiator.check(wide._differentiator, feeds, wrt, losses, tolerance)
        return True

    # In other libraries' programs

    def to_torch(self, outputs: References | None = None) -> Any:
        """A `torch.nn.Module` from the inputs, in order, to one output or a tuple of several.

        Its parameters are this graph's variables, so what an optimizer does to them is saved.
        If `outputs` are named, it takes only the inputs that those need.
        """
        from samediff.facade.bridges.torch_module import GraphModule

        return GraphModule(self, None if outputs is None else self.resolve(outputs))

    def to_jax(self, outputs: References | None = None) -> Callable[..., Any]:
        """As `to_torch`, but a function for `jax.jit`, `jax.grad` and `jax.vmap`.

        It also takes `weights=`, arrays by name in the place of stored values, `training=`, and
        `seed=`, an integer for random ops.
        """
        from samediff.facade.bridges.jax_function import GraphFunction

        return GraphFunction(self, None if outputs is None else self.resolve(outputs))

    # Training

    @property
    def training_config(self) -> TrainingConfig | None:
        """Assigning one with other rates or coefficients keeps the state, and compiles nothing."""
        return self._trainer.config

    @training_config.setter
    def training_config(self, config: TrainingConfig | None) -> None:
        self._trainer.set_config(config)

    @property
    def training_state(self) -> TrainingState:
        """The counters, updater state and history that carry over from one call to the next."""
        return self._trainer.state

    @training_state.setter
    def training_state(self, state: TrainingState) -> None:
        self._trainer.state = state

    def make_trainable(self, match: str | Iterable[str] | None = None) -> list[SDVariable]:
        """Turn the model's weights, or those whose names fit a glob, into variables.

        A quantised weight becomes a float of the same name, which is saved as integers again.
        """
        weights = find_weights(self, match, with_codes=True)
        make_float_copies(self, weights)
        self.convert_to_variables(weights)
        return weights

    def add_lora(
        self,
        match: str | Iterable[str] | None = None,
        rank: int = 8,
        *,
        alpha: float | None = None,
        seed: int = 0,
    ) -> list[SDVariable]:
        """Freeze the weights of matmuls and convolutions, and give each a low-rank adapter.

        `match` has globs for the names of the weights or of their nodes. An adapter starts at zero,
        and is scaled by `alpha / rank`, by default 1. Returns the new variables, two for each.
        """
        return add_adapters(self, match, rank, alpha, seed)

    def merge_lora(self) -> None:
        """Add the adapters of float weights into them for good. Saving as ONNX does so on a copy.

        Those of quantised weights stay, since rounding would lose what they have learned.
        """
        if adapters_in(self):
            for training in self._trainers.every:
                training.state.best_weights = {}  # they hold the adapters apart
        merge_adapters(self)

    def save_lora(self, folder: str | os.PathLike[str]) -> None:
        """Write the adapters alone, in the layout of Hugging Face's PEFT."""
        from samediff.training.adapters.peft import save_adapters

        with self._runner.lock.held():
            save_adapters(self, folder)

    def load_lora(self, folder: str | os.PathLike[str]) -> list[SDVariable]:
        """As `add_lora`, with the adapters that `save_lora` or PEFT wrote."""
        from samediff.training.adapters.peft import load_adapters

        return load_adapters(self, folder)

    def fit_batch(self, feeds: Feeds) -> float:
        """Take one training step. Returns the loss as it was before the step."""
        return self._trainer.fit_batch(feeds)

    def fit(
        self,
        data: Data,
        epochs: int = 1,
        batch_size: int | None = None,
        shuffle: bool | None = None,
        *,
        seed: int = 0,
        validation: Data | None = None,
        validation_frequency: int = 1,
        evaluations: Evaluator | Iterable[Evaluator] = (),
        listeners: Listener | Iterable[Listener] = (),
        resume: bool = False,
        progress: bool | None = None,
    ) -> History:
        """Train for some epochs, and return what each of them measured.

        `data` is a dict of arrays, which is cut into batches (by default of 32, shuffled by
        `seed`), or an iterable of batches. `evaluations` judge training and validation alike.
        With `resume`, the latest run goes on from where it stood until it has had `epochs` in all.
        `progress` is shown by default if stderr is a terminal.
        """
        return self._trainer.fit(
            data,
            epochs,
            batch_size,
            shuffle,
            seed=seed,
            validation=validation,
            validation_frequency=validation_frequency,
            evaluations=listed(evaluations),
            listeners=[*self.listeners, *listed(listeners)],
            resume=resume,
            progress=progress,
        )

    def trainer(
        self, config: TrainingConfig, match: References | None = None, *, name: str | None = None
    ) -> Trainer:
        """A trainer of the variables that fit `match`, with its own state and compiled step.

        It is kept in `trainers`, by default under its globs. In a graph that was loaded or copied,
        the call that made a trainer gives that one again, with the state that it had.
        """
        return self._trainers.make(config, match, name)

    @property
    def trainers(self) -> MutableMapping[str, Trainer]:
        """Those that `trainer` has made, by name. A .samediff file keeps them."""
        return self._trainers

    def evaluate(
        self,
        data: Data,
        *evaluations: Evaluator,
        output: Reference | None = None,
        labels: Reference | None = None,
        batch_size: int | None = None,
        listeners: Listener | Iterable[Listener] = (),
    ) -> Any:
        """Judge `output` against the data's `labels`, by default with a new `Evaluation`.

        Returns the evaluation, or a tuple of several. Unless named, the output is the only one
        that is no scalar, and the labels are the only array that it is not computed from.
        """
        listening = [*self.listeners, *listed(listeners)]
        return self._trainer.evaluate(data, evaluations, output, labels, batch_size, listening)

    def resume_from(self, checkpoint: SameDiff) -> None:
        """Take over the weights, configuration and training state of a loaded checkpoint.

        This graph must have been built as the checkpoint's was, with the same names.
        """
        if not isinstance(checkpoint, SameDiff):
            raise ArgumentError("it takes a graph. Pass samediff.load(path).", "resume_from")
        self._trainers.resume_from(checkpoint._trainers)

    def calc_regularization_score(self) -> float:
        """The sum of the configured penalties, over the trainable weights as they are now."""
        return self._trainer.regularization_score()

    # Editing

    def assign_array(self, reference: Reference, array: Any) -> None:
        with self._runner.lock.held():
            super().assign_array(reference, array)

    def assign_arrays(self, arrays: Mapping[Any, Any]) -> None:
        with self._runner.lock.held():
            super().assign_arrays(arrays)

    def _lets_vary(self, variable: SDVariable) -> bool:
        """Once the graph has run, each new value would otherwise mean compiling it again."""
        if variable.tensor_type.known is None:
            return variable.weight is not None and variable.weight.varies
        return self._runner.has_prepared and not decides_shapes(variable)

    def convert_to_constants(self, references: References) -> None:
        """Freeze stored values, so that training leaves them alone. Their updater state goes."""
        variables = self.resolve(references)
        super().convert_to_constants(variables)
        for weight in (x.weight for x in variables if x.weight):
            for training in self._trainers.every:
                training.state.slots.pop(weight, None)

    def rename_variable(self, old: Reference, name: str) -> None:
        """The training configuration and state follow the variable to its new name."""
        with self._trainers.following_rename(variable := self[old], name):
            super().rename_variable(variable, name)

    def convert_data_types(self, dtypes: Mapping[Any, DataTypeLike]) -> None:
        """Give placeholders and stored values other data types. What is computed follows."""
        with self._editing():
            convert_data_types(self, {self[x]: as_dtype(dtype) for x, dtype in dtypes.items()})

    @contextmanager
    def _editing(self) -> Iterator[None]:
        with self._runner.lock.held(), super()._editing(), self._differentiator.deriving_anew():
            yield
        self._functions.pop(GRAD, None)

    def quantize(self, data: Data, bits: int = 8) -> Self:
        """A new graph with 8- or 4-bit weights, which is saved as ordinary ONNX.

        `data` holds typical inputs, as `fit` takes them, and needs no labels. Each layer is fitted
        to this graph's results. If held-out outputs then no longer follow these, that is an error.
        """
        return self._quantized(data, bits)[0]

    def _quantized(
        self, data: Data, bits: int, progress: Progress | None = None
    ) -> tuple[Self, Report]:
        from samediff.quantizing.quantizer import quantize

        small = type(self)(**dataclasses.asdict(options := self._runner.options))
        with self._runner.lock.held():
            return small, quantize(self._files.for_export(), small, data, bits, options, progress)

    # Sub-functions

    def invoke_graph_on(
        self,
        target: Graph,
        inputs: Inputs = (),
        outputs: References | None = None,
        *,
        scope: str = "graph",
    ) -> dict[str, SDVariable]:
        """Copy this graph into `target`, under `scope/`, and return the copies of `outputs`.

        `inputs` gives variables of `target` for this graph's placeholders, in order, or maps any
        of its variables to them. Placeholders that are left over become the target's.
        """
        return invoked(self, target, inputs, outputs, scope, share_weights=False)

    def define_function(
        self, name: str, body: Callable[..., Any], inputs: Sequence[Reference] = ()
    ) -> Self:
        """Keep what `body(function, *parameters)` builds in a new graph, `function`.

        The parameters have the types of `inputs`. What `body` returns becomes the outputs.
        """
        function = type(self)(**dataclasses.asdict(self._runner.options))
        function.seed_scope = f"{self.seed_scope}{name}/"
        parameters = [
            function.add_input(x.type if x.shape is None else x.tensor_type.without_elements())
            for x in self.resolve(inputs)
        ]
        function.outputs = body(function, *parameters)
        self.put_sub_function(name, function)
        return function

    def put_sub_function(self, name: str, function: Graph) -> None:
        """Keep a graph under `name`."""
        self._functions.put(name, function)

    def get_function(self, name: str) -> Graph:
        return self._functions[name]

    @property
    def defined_function_names(self) -> list[str]:
        return list(self._functions)

    def invoke_function_on(
        self, name: str, target: Graph, inputs: Inputs = (), outputs: References | None = None
    ) -> dict[str, SDVariable]:
        """`invoke_graph_on` for a sub-function. All its uses in `target` share stored values."""
        return invoked(self.get_function(name), target, inputs, outputs, name, share_weights=True)

    def create_grad_function(self, wrt: References | None = None) -> Self:
        """A copy of the graph whose outputs are the gradients of its loss, for `wrt` or else for
        all trained variables. It is kept as the sub-function "grad" until the next edit.
        """
        self._functions.pop(GRAD, None)
        trained = (x for x in self.variables if x.variable_type is VariableType.VARIABLE)
        names = names_of(trained if wrt is None else self.resolve(wrt))
        function = self.dup()
        function.outputs = function.grad(None, names)
        self._functions[GRAD] = function
        return function

    # Saving and copying

    def save(
        self,
        path: str | os.PathLike[str],
        *,
        opset: int | None = None,
        external_data: bool | None = None,
        keep_signature: bool = True,
    ) -> None:
        """Write the graph in the format that the suffix names. A failure harms no older file.

        A .samediff file holds the whole graph and the state of its training, and takes no options.

        An .onnx file holds what `outputs` need, in inference mode. Its `opset` is by default the
        source file's, or else the lowest from 17 that holds the graph. With `external_data`, the
        default over 2 GB or if the source had it, weights go to `<path>.data`. Without
        `keep_signature`, inputs and outputs declare the graph's shapes and not the source file's.
        """
        self._files.save(path, opset, external_data, keep_signature)

    def _load_archive(self, path: Path, outputs: list[str] | None, **shaping: Any) -> None:
        self._files.load_archive(path, outputs, **shaping)

    def _load_nd4j(self, path: Path, outputs: list[str] | None, **shaping: Any) -> None:
        self._files.load_nd4j(path, outputs, **shaping)

    def dup(self) -> Self:
        with making_room_for(self), self._runner.lock.held():
            return super().dup()

    __copy__ = dup

    def __getstate__(self) -> dict[str, Any]:
        """What was compiled stays behind, as do listeners, which hold files and terminals."""
        state = {k: v for k, v in super().__getstate__().items() if k not in _PARTS}
        runner = self._runner
        running = runner.options, runner.next_run_number()
        training = self._trainers.contents()
        return state | {"listeners": [], "parts": (running, self._differentiator.calls, training)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        running, calls, training = state.pop("parts")
        super().__setstate__(state)
        self._make_parts(*running)
        self._differentiator.calls = calls
        self._trainers.adopt(training)

    # Describing

    def get_variables_in_scope(self, scope: str) -> list[SDVariable]:
        """The variables whose names begin with `scope/`."""
        return [x for x in self.variables if x.name.startswith(scope.removesuffix("/") + "/")]

    def get_ops_in_scope(self, scope: str) -> list[Node]:
        """The nodes whose names begin with `scope/`."""
        return [node for node in self.nodes if node.name.startswith(scope.removesuffix("/") + "/")]

    def num_elements(self) -> int:
        """How many numbers the variables and constants store."""
        return sum(x.weight.array.size for x in self.variables if x.weight is not None)

    def summary(self) -> str:
        """Counts, the losses, and tables of the variables and the nodes."""
        return summary(self, self.defined_function_names)

    def __repr__(self) -> str:
        inputs = ", ".join(f"{x.name!r} {printable(x.type)}" for x in self.inputs) or "no inputs"
        return f"<{type(self).__name__} of {len(self.nodes)} nodes, from {inputs}>"

    def _repr_html_(self) -> str:
        """How a notebook draws it."""
        from samediff.viewing.page import notebook_frame  # `import samediff` has no time for it

        return notebook_frame(self)
