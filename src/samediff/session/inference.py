"""A loaded model, behind the methods of ONNX Runtime's session."""

from __future__ import annotations

import functools
import os
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from samediff.backends.feeds import require_mapping
from samediff.core.dtypes import Array
from samediff.core.errors import ArgumentError, SameDiffError, UnsupportedError, quoted
from samediff.core.stopping import StoppedError, stopping_when
from samediff.core.types import OptionalType
from samediff.facade.samediff import SameDiff
from samediff.session import errors
from samediff.session.binding import IOBinding
from samediff.session.descriptions import (
    ModelMetadata,
    NodeArg,
    described_input,
    described_model,
    described_outputs,
    inputs_with_defaults,
)
from samediff.session.opening import open_model, own_options, threads_of
from samediff.session.options import CPU_PROVIDER, RunOptions, SessionOptions
from samediff.session.profiling import Profile
from samediff.session.values import OrtValue, held_by
from samediff.transforms.copying import copy_into

Providers = Sequence[str | tuple[str, Mapping[str, Any]]] | None

# Each has memory of its own, and only one of them has the pool of threads.
_RUNS_AT_ONCE = 4
# In ONNX Runtime's words, by which callers tell it from other failures.
_TERMINATED = "Exiting due to terminate flag being set to true."


class InferenceSession:
    """Runs a model as ONNX Runtime's class of this name does.

    It takes the bytes of an ONNX file, or any path that `samediff.load` takes. Whatever the
    `providers`, the model runs on the CPU; asking for another one gives a warning.
    """

    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes,
        sess_options: SessionOptions | None = None,
        providers: Providers = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **kwargs: Any,
    ) -> None:
        _check_providers(providers)
        options = own_options(sess_options)
        # Other libraries read these three, under ONNX Runtime's names for them.
        is_path = isinstance(path_or_bytes, str | os.PathLike)
        self._model_path = os.fsdecode(path_or_bytes) if is_path else None
        self._sess_options = options if sess_options is None else sess_options
        self._providers = [CPU_PROVIDER]

        self._is_optimised = bool(int(options.graph_optimization_level))
        self._threads = threads_of(options)
        self._profile = Profile(options.profile_file_prefix) if options.enable_profiling else None
        with self._timing("model_loading_uri" if is_path else "model_loading_array"):
            self._graph = graph = open_model(path_or_bytes, sess_options)
        graph._runner.takes_inner_feeds = False  # as in ONNX Runtime
        self._profile_start = self._profile.start_time_ns if self._profile else 0
        if self._profile:
            self._late_write = weakref.finalize(self, self._profile.write)
        self._names = [y.name for y in graph.outputs]
        self._absent = dict.fromkeys(x.name for x in graph.inputs if type(x.type) is OptionalType)
        self._with_defaults = inputs_with_defaults(graph)
        self._is_plain = not (self._absent or self._with_defaults or self._profile)
        self._overridden: dict[frozenset[str], SameDiff] = {}

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        """The outputs of these names, or all for None. Any inner tensor may be named too."""
        # Small models spend as long here as in their kernels, so the usual call takes few steps.
        if not (run_options is None and self._is_plain and type(input_feed) is dict):
            return self._run(output_names, input_feed, {}, run_options)
        try:
            if not output_names or output_names == self._names:
                results = self._graph.output(input_feed)
                names = self._names
            else:
                results = self._graph.output(input_feed, names := self._wanted(output_names))
        except SameDiffError as error:
            raise errors.of_running(error) from None
        return [*results.values()] if len(results) == len(names) else [results[n] for n in names]

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        """`run`, with each input and output in an `OrtValue`."""
        return [*map(OrtValue, self._run(output_names, input_dict_ort_values, {}, run_options))]

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """`run` on another thread, which then calls `callback(outputs, user_data, error)`.

        `error` is empty, or else a message, and then there are no outputs. A missing feed or an
        unknown name is raised at once.
        """
        try:
            (graph, feeds), names = self._completed(input_feed), self._wanted(output_names)
            graph._runner.call_for(feeds, tuple(names))
        except SameDiffError as error:
            raise errors.of_running(error) from None

        def run() -> None:
            try:
                outputs, message = self._run(names, feeds, {}, run_options), ""
            except Exception as error:  # whatever it is, the caller is waiting to be told
                outputs, message = [], str(error) or repr(error)
            callback(outputs, user_data, message)

        # Asking for the result logs an exception of the callback's, which would else be lost.
        _background(os.getpid()).submit(run).add_done_callback(Future.result)

    def io_binding(self) -> IOBinding:
        """A new binding for `run_with_iobinding`."""
        return IOBinding(self)

    def run_with_iobinding(
        self, iobinding: IOBinding, run_options: RunOptions | None = None
    ) -> None:
        """Compute the bound outputs from the bound inputs."""
        if iobinding._session is not self:
            raise ArgumentError("the binding is another session's. Use this one's io_binding.")
        try:
            iobinding._run(functools.partial(self._run, options=run_options))
        except SameDiffError as error:
            raise errors.misuse(error) from None

    def end_profiling(self) -> str:
        """Write the profile, and return its path. That is empty if none is being taken."""
        if (profile := self._profile) is None:
            return ""
        path = profile.write()
        self._late_write.detach()
        self._profile, self._is_plain = None, not (self._absent or self._with_defaults)
        return path

    def get_profiling_start_time_ns(self) -> int:
        """Since 1970, or 0 without profiling."""
        return self._profile_start

    def get_inputs(self) -> list[NodeArg]:
        """The `name`, `type` and `shape` of each input."""
        return list(self._inputs_meta)

    def get_outputs(self) -> list[NodeArg]:
        """The `name`, `type` and `shape` of each output."""
        return list(self._outputs_meta)

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The inputs that have a value in the file, and so need not be fed."""
        return [described_input(name, kind) for name, kind in self._with_defaults.items()]

    def get_modelmeta(self) -> ModelMetadata:
        """The file's `producer_name`, `description`, `custom_metadata_map` and so on."""
        return described_model(self._graph)

    def get_session_options(self) -> SessionOptions:
        """The options that it was made with."""
        return self._sess_options

    def get_providers(self) -> list[str]:
        """Always the CPU's."""
        return list(self._providers)

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        """The CPU's provider has none."""
        return {CPU_PROVIDER: {}}

    def set_providers(
        self,
        providers: Providers = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        """The model stays on the CPU, with a warning if another provider is named."""
        _check_providers(providers)

    def disable_fallback(self) -> None:
        """Accepted, and without effect: there is no other provider to fall back on."""

    def enable_fallback(self) -> None:
        """Accepted, and without effect."""

    # Libraries ask for these before every run.

    @functools.cached_property
    def _inputs_meta(self) -> list[NodeArg]:
        return [described_input(x.name, x.type) for x in self._graph.inputs]

    @functools.cached_property
    def _outputs_meta(self) -> list[NodeArg]:
        return described_outputs(self._graph, self._is_optimised)

    def _run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        destinations: Mapping[str, Array],
        options: RunOptions | None,
    ) -> list[Any]:
        """A run in full. An output that fits its array among `destinations` may be that array."""
        profile = self._profile
        try:
            (graph, feeds), names = self._completed(input_feed), self._wanted(output_names)
            with self._timing("model_run"), self._obeying(options):
                if profile or destinations:
                    on_timed = profile.add_kernels if profile else None
                    results = graph._runner.compute_into(feeds, names, destinations, on_timed)
                else:
                    results = graph.output(feeds, names)
        except StoppedError:
            raise errors.also(SameDiffError(_TERMINATED), errors.Fail) from None
        except SameDiffError as error:
            raise errors.of_running(error) from None
        return [results[name] for name in names]

    def _obeying(self, options: RunOptions | None) -> AbstractContextManager[None]:
        if options is None:
            return nullcontext()
        if not hasattr(options, "terminate"):
            raise ArgumentError(f"run_options cannot be {options!r:.60}. Pass a RunOptions.")
        if not isinstance(options, RunOptions) and self._takes_adapters():
            raise UnsupportedError(
                "the model takes adapters, and ONNX Runtime's RunOptions do not show whether one "
                "is active. Use samediff.RunOptions, and feed the adapter's weights by name."
            )
        return stopping_when(lambda: options.terminate)

    def _takes_adapters(self) -> bool:
        """An adapter's weights are inputs whose defaults are empty."""
        return any(0 in (self._graph[name].shape or ()) for name in self._with_defaults)

    def _timing(self, name: str) -> AbstractContextManager[None]:
        profile = self._profile
        return profile.timing(name) if profile else nullcontext()

    def _wanted(self, output_names: Sequence[str] | None) -> list[str]:
        if output_names and isinstance(output_names, str):
            error = ArgumentError(f"output_names must be a list, as in [{output_names!r}].")
            raise errors.also(error, TypeError)
        return list(output_names or self._names)

    def _completed(self, given: Mapping[str, Any]) -> tuple[SameDiff, dict[str, Any]]:
        """The graph that takes these feeds, and the feeds with None for each optional left out."""
        feeds = {name: held_by(value) for name, value in require_mapping(given).items()}
        overrides = frozenset(self._with_defaults.keys() & feeds.keys())
        if overrides and overrides not in self._overridden:
            self._overridden[overrides] = self._with_inputs_for(overrides)
            self._overridden[overrides]._runner.takes_inner_feeds = False
        return self._overridden.get(overrides, self._graph), {**self._absent, **feeds}

    def _with_inputs_for(self, initializers: frozenset[str]) -> SameDiff:
        """A copy in which these are fed. It shares the other weights."""
        copy, graph = SameDiff(threads=self._threads), self._graph
        fed = {graph[n]: copy.add_input(self._with_defaults[n], n) for n in sorted(initializers)}
        copies = copy_into(copy, graph.variables, fed)
        copy.outputs = [copies[y] for y in graph.outputs]
        return copy


@functools.cache
def _background(process: int) -> ThreadPoolExecutor:
    """One for each process, since a fork keeps no threads."""
    return ThreadPoolExecutor(_RUNS_AT_ONCE, "samediff-run")


def _check_providers(providers: Providers) -> None:
    listed = [providers] if isinstance(providers, str) else providers or ()
    names = (provider if isinstance(provider, str) else provider[0] for provider in listed)
    if others := [name for name in names if name != CPU_PROVIDER]:
        warnings.warn(f"samediff has no {quoted(others)}, so it runs on the CPU.", stacklevel=3)
