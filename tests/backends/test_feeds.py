"""Odd feeds and bad ones, and who owns what memory."""

import numpy as np
import pytest
from backends.support import W, batch, check, dense_layer

import samediff


def unaligned(x):
    return np.frombuffer(b"." + x.tobytes(), x.dtype, offset=1).reshape(x.shape)


def read_only(x):
    return np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape)


DISGUISES = {
    "Fortran": np.asfortranarray,
    "unaligned": unaligned,
    "read-only": read_only,
    "list": np.ndarray.tolist,
    "buffer": memoryview,
    "subclass": lambda x: x.view(np.recarray),
    "reversed": lambda x: x[::-1, ::-1],
    "strided": lambda x: np.repeat(x, 2, 1)[:, ::2],
    "byte-swapped": lambda x: x.astype(x.dtype.newbyteorder()),
    "float64": lambda x: x.astype(np.float64),
    "broadcast": lambda x: np.broadcast_to(x[0], x.shape),
    "empty": lambda x: x[:0],
}


@pytest.mark.parametrize("disguise", DISGUISES.values(), ids=DISGUISES)
def test_feeds_may_lie_in_memory_in_any_way(disguise, backend):
    graph, x = dense_layer(backend), batch(6)
    for fed in (x, disguise(x), disguise(x), x):  # a repeated call takes a shorter path
        check(graph, fed)


def test_a_batch_of_none_is_flattened_as_any_other(backend):
    x = samediff.SameDiff(backend=backend).placeholder("x", ("batch", 8, 5))
    assert (x.reshape([x.dim(0), -1]) @ W).eval({x: np.ones((0, 8, 5))}).shape == (0, 90)
    fed = x.graph.placeholder("shape", (2,), "int64")
    assert x.reshape(fed).eval({x: np.ones((0, 8, 5)), fed: [0, -1]}).shape == (0, 40)


def test_any_byte_but_zero_is_true(backend):
    graph = samediff.SameDiff(backend=backend)
    mask = graph.placeholder("mask", (None,), "bool")
    fed = np.uint8([0, 255, 2, 1] * 9).view(bool)  # Pillow's one-bit images hold 255
    results = graph.output({mask: fed}, [mask.cast_to("int32"), (~mask).cast_to("int32")])
    np.testing.assert_array_equal(list(results.values()), [[0, 1, 1, 1] * 9, [1, 0, 0, 0] * 9])


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        ("int32", 2.5),
        ("int32", 2**31),
        ("int64", np.nan),
        ("uint8", -1),
        ("bool", 2),
        ("float32", 2**24 + 1),
        ("float32", 1j),
        ("float32", -1e300),
        ("float16", 70_000.0),
        ("float8_e4m3fn", 1000.0),
        ("float8_e4m3fn", np.inf),
        ("float4_e2m1fn", 1000.0),
        ("float4_e2m1fn", np.nan),
    ],
)
def test_a_cast_that_loses_information_is_refused(dtype, value, backend):
    graph = samediff.SameDiff(backend=backend)
    x = graph.placeholder("x", (1,), dtype)
    assert x.eval({x: np.array([1.0])}) == 1
    with pytest.raises(samediff.SameDiffError, match=f"feed 'x'.*{dtype} is needed"):
        x.eval({x: np.array([value])})


@pytest.mark.parametrize(
    ("dtype", "fed", "expected"),
    [
        ("uint64", [2**63 + 1, 2**64 - 1, 1], [2**63 + 1, 2**64 - 1, 1]),
        ("int64", [2**53 + 1, 1.0], [2**53 + 1, 1]),
        ("float4_e2m1fn", [6.4, -0.6], [6, -0.5]),
        ("string", ["a\0", np.array("b")], ["a\0", "b"]),
        ("string", ["é".encode()], ["é"]),
        ("string", np.array(["é".encode()]), ["é"]),
        ("string", np.array(["é".encode()], object), ["é"]),
    ],
)
def test_a_feed_keeps_all_that_its_type_can_hold(dtype, fed, expected):
    x = samediff.SameDiff(backend="reference").placeholder("x", (None,), dtype)
    assert x.eval({x: fed}).tolist() == expected


@pytest.mark.parametrize(
    ("dtype", "fed", "message"),
    [
        ("uint64", [2**63, 2.5], "cannot hold the value 2.5"),
        ("string", [b"\xff"], "no text in UTF-8"),
        ("string", ["a", 1], "the number 1 among strings"),
        ("float32", np.array([1.5], object), "the number 1.5 among .* Python objects"),
    ],
)
def test_a_list_with_an_odd_element_is_refused(dtype, fed, message):
    x = samediff.SameDiff(backend="reference").placeholder("x", (None,), dtype)
    with pytest.raises(samediff.SameDiffError, match=message):
        x.eval({x: fed})


def test_a_cast_keeps_what_is_not_finite_and_a_mask_is_refused(backend):
    x = samediff.SameDiff(backend=backend).placeholder("x", (3,))
    fed = np.ma.array([np.nan, -np.inf, 1], mask=False)
    np.testing.assert_array_equal((x + 1).eval({x: fed}), [np.nan, -np.inf, 2])
    fed[2] = np.ma.masked
    with pytest.raises(samediff.SameDiffError, match=r"feed 'x'.*masked"):
        x.eval({x: fed})


def test_feeds_are_never_written_to(backend):
    graph = samediff.SameDiff(backend=backend)
    x, w = graph.placeholder("x", (None, 40)), graph.var("w", W[:, 0])
    # Each of these would be quicker in place.
    scattered = graph.scatter_add(x, np.array([0]), x[1:2])
    _, looped = graph.while_loop(
        [0, x], lambda i, _: i < 3, lambda i, y: (i + 1, graph.scatter_add(y, i[None], y[:1]))
    )
    graph.training_config = samediff.TrainingConfig((looped * w).sum())
    fed = batch(3)
    for _ in range(2):
        graph.output({x: fed}, [scattered, looped, graph.nn.relu(-x)])
        graph.fit_batch({x: fed})
    np.testing.assert_array_equal(fed, batch(3))


@pytest.mark.parametrize("rows", [3, 8000])
def test_results_belong_to_the_caller(rows, backend):
    graph = dense_layer(backend)
    x, w, y = graph.resolve(["x", "w", "y"])
    sized_by_data = y[: (x[:, 0] > -1).cast_to("int64").sum()]
    wanted = [x, w, y, x.reshape(-1), graph.identity(y), y.T, sized_by_data]
    fed = batch(rows)
    # Only views are kept, which must be enough to keep the memory.
    first = [result[1:] for result in graph.output({x: fed}, wanted).values()]
    copies = [result.copy() for result in first]
    for _ in range(2):
        for result in graph.output({x: -fed}, wanted).values():
            result[...] = 7
    for result, copy in zip(first, copies):
        np.testing.assert_array_equal(result, copy)
        result[...] = 7
    np.testing.assert_array_equal(fed, batch(rows))
    np.testing.assert_array_equal(w.value, W)


def test_the_memory_of_a_large_result_serves_again_once_it_is_dropped():
    graph, feeds = dense_layer(), {"x": batch(8000)}
    address = graph.output_single(feeds).ctypes.data
    in_its_place = np.empty((8000, 90), "f4")
    assert graph.output_single(feeds).ctypes.data == address != in_its_place.ctypes.data


LOOKUPS = {
    "gather": lambda g, table, i: g.gather(table, i),
    "gather_nd": lambda g, table, i: g.gather_nd(table, i[:, None]),
    "scatter": lambda g, table, i: g.gather(g.scatter_add(table, i, np.zeros((2, 90), "f4")), i),
    "loop": lambda g, table, i: g.while_loop(
        [0, table[:2]], lambda n, _: n < 2, lambda n, _: (n + 1, g.gather(table, i * n))
    )[1],
}


@pytest.mark.parametrize("lookup", LOOKUPS.values(), ids=LOOKUPS)
def test_an_index_out_of_range_raises_and_the_graph_still_works(lookup, backend):
    graph = samediff.SameDiff(backend=backend)
    y = lookup(graph, graph.constant("table", W), graph.placeholder("i", (2,), "int64"))
    for bad in (40, -41, 2**32, 2**62, -(2**63)):
        with pytest.raises(samediff.SameDiffError, match=f"index {bad} is outside.* 40"):
            y.eval({"i": [0, bad]})
        np.testing.assert_array_equal(y.eval({"i": [-1, 3]}), W[[-1, 3]])


def test_a_step_with_an_index_out_of_range_changes_no_weight(backend):
    graph = samediff.SameDiff(backend=backend)
    rows = graph.gather(graph.var("table", W), graph.placeholder("i", (None,), "int64"))
    graph.training_config = samediff.TrainingConfig(rows.sum(), updater=samediff.Sgd(1.0))
    with pytest.raises(samediff.SameDiffError, match="index 40 is outside"):
        graph.fit_batch({"i": [0, 40]})
    graph.fit_batch({"i": [1]})
    np.testing.assert_array_equal(graph["table"].value, W - (np.arange(40) == 1)[:, None])


@pytest.mark.parametrize("dtype", ["int8", "int32", "int64"])
def test_integer_division_never_traps(dtype, backend):
    graph = samediff.SameDiff(backend=backend)
    a, b = (graph.placeholder(name, (None,), dtype) for name in "ab")
    least = np.iinfo(dtype).min
    feeds = {a: [7, 0, least, least, -7] * 7, b: [0, 0, 0, -1, 2] * 7}
    by_literals = [a // 0, a // -1, a % -1]
    quotient, rest, *others = graph.output(feeds, [a // b, a % b, *by_literals]).values()
    np.testing.assert_array_equal(quotient, [0, 0, 0, least, -4] * 7)
    np.testing.assert_array_equal(rest, [0, 0, 0, 0, 1] * 7)
    np.testing.assert_array_equal(others, [[0] * 35, [-7, 0, least, least, 7] * 7, [0] * 35])


@pytest.mark.parametrize(
    ("build", "shape"),
    [
        pytest.param(lambda z: z + 1, [2**28, 2**28], id="result"),
        pytest.param(lambda z: (z @ z).sum(), [2**28, 2**28], id="temporary"),
        pytest.param(lambda z: z + 1, [2**31, 2**31], id="bytes-overflow"),
        pytest.param(lambda z: z + 1, [2**32, 2**32], id="elements-overflow"),
    ],
)
def test_a_size_that_no_memory_holds_is_an_error(build, shape, backend):
    graph = samediff.SameDiff(backend=backend)
    y = build(graph.placeholder("x", ()).broadcast_to(graph.placeholder("shape", (2,), "int64")))
    with pytest.raises(samediff.SameDiffError, match="no memory"):
        y.eval({"x": 1, "shape": shape})
    assert y.eval({"x": 1, "shape": [1, 1]}) == build(np.ones((1, 1)))


def test_a_feed_too_large_to_make_dense_is_an_error(backend):
    with pytest.raises(samediff.SameDiffError, match="feed 'x': there is no memory"):
        dense_layer(backend).output({"x": np.broadcast_to(batch(1), (2**50, 40))})


@pytest.mark.parametrize("count", [2, 2**17])
def test_a_bad_index_from_16_bit_floats_is_named_as_it_was_computed(count):
    graph = samediff.SameDiff()
    x = graph.placeholder("x", (None,), "float16")
    found = graph.constant("table", np.ones(5, "f"))[(x * x / x).cast_to("int64")]
    with pytest.raises(samediff.SameDiffError, match="index 300 is outside"):
        found.eval({x: np.full(count, 300)})
