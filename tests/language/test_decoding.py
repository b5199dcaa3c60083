"""Every form of export gives ONNX Runtime's tokens, whatever its cache has been through."""

import numpy as np
import pytest
from language import decoders

import samediff

IDS = np.random.default_rng(0).integers(0, 256, 600).tolist()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return samediff.LanguageModel(decoders.write(tmp_path_factory.mktemp("model")))


def exactly(model, ids, count):
    return model.generate(ids, max_new_tokens=count, min_new_tokens=count)


@pytest.mark.parametrize("form", decoders.BODIES)
def test_greedy_tokens_are_onnxruntimes(form, backend, tmp_path):
    model = samediff.LanguageModel(decoders.write(tmp_path, form), backend=backend)
    # The later prompts go on from the cache, and go back into it.
    for ids in (IDS[:70], IDS[:70] + decoders.greedy(form, IDS[:70], 3) + IDS[:9], IDS[:31], [7]):
        assert exactly(model, ids, 6) == decoders.greedy(form, ids, 6)


@pytest.mark.parametrize("form", ["spelled", "rounded", "fused", "sliding"])
def test_a_session_gives_onnxruntimes_logits(form):
    ours, theirs = decoders.steps(form, samediff), decoders.steps(form)
    for ids in (IDS[:67], IDS[:1], IDS[:3], IDS[:13]):
        np.testing.assert_allclose(ours(ids), theirs(ids), atol=0.01 if form == "rounded" else 1e-4)


@pytest.mark.parametrize("form", ["spelled", "fused"])
def test_a_session_copies_each_cache_once(form):
    graph, past = samediff.load(decoders.decoder(form)), np.zeros((1, 2, 600, 16), "f4")
    feeds = {"input_ids": [[1]], "attention_mask": [[1] * 601], "position_ids": [[600]]}
    steps = graph.explain({x.name: feeds.get(x.name, past) for x in graph.inputs}).steps
    assert "attention" in [step.kind for step in steps]
    copies = [step for step in steps if step.kind == "loop" and step.bytes > 2 * past.nbytes]
    assert len(copies) == 2


@pytest.mark.parametrize("form", ["spelled", "rounded", "merged", "fused", "sliding"])
def test_generation_never_copies_the_cache(form, tmp_path):
    model = samediff.LanguageModel(decoders.write(tmp_path, form))
    exactly(model, IDS, 2)
    program, (cache,) = model._decoder._program(True), model._decoder._idle
    values = [np.array([[1]]), np.array(len(IDS)), *cache.states]
    steps = program.run.explain([values[i] for i in program.order], 0).steps
    assert not [s for s in steps if "concat" in s.ops or "scatter" in s.ops]
    assert "attention" in [step.kind for step in steps]


def test_a_long_prompt_goes_in_pieces_and_the_cache_grows(model):
    assert exactly(model, IDS, 3) == decoders.greedy("spelled", IDS, 3)
    other = samediff.LanguageModel(model._folder.root)
    assert exactly(other, IDS[:2], 270) == decoders.greedy("spelled", IDS[:2], 270)


def test_a_text_that_passes_longropes_limit_is_read_again(tmp_path):
    model = samediff.LanguageModel(decoders.write(tmp_path, "switching"))
    # Across the limit, beyond it at once, back to another long text, and back to a short one.
    for ids in (IDS[:298], IDS[1:500], IDS[1:100] + IDS[:300], IDS[1:50]):
        tokens = exactly(model, ids, 5)
        assert tokens == [decoders.greedy("switching", ids + tokens[:i], 1)[0] for i in range(5)]


def test_a_conversation_computes_only_what_is_new(model, monkeypatch):
    answer, counts, advance = exactly(model, IDS[:40], 4), [], model._decoder._advance
    monkeypatch.setattr(
        model._decoder, "_advance", lambda *a: counts.append(len(a[-1])) or advance(*a)
    )
    exactly(model, IDS[:40] + answer + IDS[:5], 2)
    assert counts == [6, 1]


def test_streams_under_way_at_once_keep_apart(model):
    prompts = IDS[:20], IDS[:10] + IDS[30:35]
    streams = [model.stream(ids, max_new_tokens=5, min_new_tokens=5) for ids in prompts]
    found = np.transpose(list(zip(*streams))).tolist()
    assert found == [decoders.greedy("spelled", ids, 5) for ids in prompts]


def test_an_interrupted_stream_leaves_the_cache_whole(model):
    stream = model.stream(IDS[100:120], min_new_tokens=9)
    next(stream)
    with pytest.raises(KeyboardInterrupt):
        stream.throw(KeyboardInterrupt())
    assert exactly(model, IDS[100:125], 4) == decoders.greedy("spelled", IDS[100:125], 4)


def test_generation_follows_a_change_to_the_weights(tmp_path):
    model = samediff.LanguageModel(decoders.write(tmp_path))
    before = exactly(model, IDS[:30], 5)
    model.graph["wv"].value = -model.graph["wv"].value
    model.graph.save(tmp_path / "model.onnx")
    expected = exactly(samediff.LanguageModel(tmp_path), IDS[:30], 5)
    assert exactly(model, IDS[:30], 5) == expected != before


def test_the_context_ends_an_answer(model):
    ids = (IDS * 2)[: decoders.CONTEXT - 2]
    assert len(exactly(model, ids, 9)) == 2
