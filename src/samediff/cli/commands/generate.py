"""`samediff generate`"""

from __future__ import annotations

import contextlib
import re
import sys
from typing import TYPE_CHECKING, Annotated, Any

import typer

from samediff.cli.arguments import Threads
from samediff.cli.terminal import counted, note, working
from samediff.core.errors import ArgumentError
from samediff.core.text import printable

if TYPE_CHECKING:
    from samediff.language.model import Prompt
    from samediff.language.timing import TimedModel

# What could steer a terminal. Tabs, new lines and the joiners inside emoji are text.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def generate(
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL", help="A language model's folder or .onnx file, or hf://owner/name."
        ),
    ],
    words: Annotated[
        list[str] | None,
        typer.Argument(metavar="[PROMPT]...", help="A - among them stands for what is piped in."),
    ] = None,
    system: Annotated[
        str | None, typer.Option(metavar="TEXT", help="A system message to begin the chat.")
    ] = None,
    raw: Annotated[
        bool, typer.Option("--raw", help="Continue the text, without the chat template.")
    ] = False,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The longest answer.")] = 512,
    temperature: Annotated[
        float | None, typer.Option(min=0, help="Draw tokens: the higher, the bolder.")
    ] = None,
    top_k: Annotated[int | None, typer.Option(min=1, help="Draw among so many tokens.")] = None,
    top_p: Annotated[
        float | None, typer.Option(min=0, max=1, help="Draw among this share of the probability.")
    ] = None,
    seed: Annotated[int | None, typer.Option(min=0, help="Draw, the same way each time.")] = None,
    repetition_penalty: Annotated[
        float, typer.Option(help="Above 1, tokens that have occurred are less likely.")
    ] = 1.0,
    stop: Annotated[
        list[str] | None, typer.Option(metavar="TEXT", help="End before this text. Repeatable.")
    ] = None,
    threads: Threads = None,
) -> None:
    """Let a language model answer a prompt or what is piped in. With neither, chat."""
    from samediff.language.sampling import Settings
    from samediff.language.timing import TimedModel

    settings: dict[str, Any] = {
        "max_new_tokens": max_new_tokens,
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "seed": seed,
        "repetition_penalty": repetition_penalty,
        "stop_strings": stop,
    }
    Settings(**settings)  # refuses a bad one before the model is loaded
    prompt = _prompt(words or ([] if sys.stdin.isatty() else ["-"]))
    with working(f"Loading {model}"):
        speaker = TimedModel(model, threads=threads)
        is_chat = speaker._tokenizer.has_chat_template and not raw
    if system is not None and not is_chat:
        raise ArgumentError("--system needs a chat template. Put its text in the prompt instead.")
    messages = [] if system is None else [{"role": "system", "content": system}]

    def reply(text: str) -> None:
        asked = [*messages, {"role": "user", "content": text}]
        answer = _answer(speaker, asked if is_chat else text, settings, prompt is None)
        messages[:] = *asked, {"role": "assistant", "content": answer}

    if prompt is not None:
        return reply(prompt)
    with contextlib.suppress(ImportError):  # it gives `input` editing, and Windows has its own
        import readline  # noqa: F401
    note("Ctrl-C cuts an answer short, and Ctrl-D ends the chat.")
    while (line := _typed()) is not None:
        try:
            reply(line)
        except ArgumentError as error:
            note(f"{type(error).__name__}: {error}")
    return None


def _prompt(words: list[str]) -> str | None:
    if not words:
        return None
    text = " ".join(_piped() if word == "-" else word for word in words)
    if not text.strip():
        raise ArgumentError("the prompt is empty. Write one after the model, or pipe one in.")
    return text


def _piped() -> str:
    try:
        text = sys.stdin.buffer.read().decode("utf-8-sig")
    except UnicodeDecodeError:
        raise ArgumentError("what is piped in is not UTF-8. Convert it to that.") from None
    if "\0" in text:
        raise ArgumentError("what is piped in is binary, or UTF-16. Convert it to UTF-8 text.")
    return text.replace("\r\n", "\n").removesuffix("\n")


def _typed() -> str | None:
    """The next line that is not empty, or None at the end."""
    try:
        while not (line := input("> ")).strip():
            pass
    except EOFError:
        print()
        return None
    return line


def _answer(speaker: TimedModel, prompt: Prompt, settings: dict[str, Any], goes_on: bool) -> str:
    """Print the answer as it comes, and then its pace. In a chat that `goes_on`, Ctrl-C ends it."""
    pieces, stream = [], speaker.stream(prompt, **settings)
    try:
        with working("Reading"):
            piece = next(stream, None)
        while piece is not None:
            pieces.append(piece)
            if sys.stdout.isatty():
                piece = _CONTROLS.sub(lambda found: printable(found[0]), piece)
            print(piece, end="", flush=True)
            piece = next(stream, None)
    except KeyboardInterrupt:
        if not goes_on:
            raise
    print(flush=True)
    pace = speaker.pace
    report = f"Read {counted(pace.prompt_tokens, 'token')} in {pace.prompt_seconds:.2f} s, "
    report += f"wrote {pace.new_tokens:,}"
    if pace.later_seconds:
        report += f" at {(pace.new_tokens - 1) / pace.later_seconds:,.1f} tokens a second"
    is_cut = not pace.has_ended and pace.new_tokens == settings["max_new_tokens"]
    note(f"{report}." + " The answer was cut at --max-new-tokens." * is_cut)
    return "".join(pieces)
