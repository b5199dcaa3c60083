"""Each engine, set up for a task. It is imported on demand, so that a process holds only its own.

Setting one up gives a function, which does the work once and returns a list of arrays.
"""

import numpy as np

from benchmarks import THREADS

RATE = 1e-5


def samediff_inference(path, feeds):
    import samediff

    graph = samediff.load(path, threads=THREADS)
    return lambda: list(graph.output(feeds).values())


def onnxruntime_inference(path, feeds):
    session = onnxruntime_session(path)
    return lambda: session.run(None, feeds)


def onnxruntime_session(path):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = THREADS, 3
    return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])


def openvino_inference(path, feeds):
    import openvino

    # Left to itself, it drops to bfloat16 on a CPU that has it.
    options = {"INFERENCE_NUM_THREADS": THREADS, "INFERENCE_PRECISION_HINT": "f32"}
    request = openvino.Core().compile_model(path, "CPU", options).create_infer_request()
    return lambda: list(request.infer(feeds).values())


def torch_inference(network, feeds):
    torch, tensors = pytorch(), _tensors(feeds)
    torch.set_grad_enabled(False)
    _lay_out_weights(network)
    return lambda: [network(*tensors.values()).numpy()]


def samediff_training(path, batches):
    """A step of Adam on each batch's mean squared error. It gives the losses."""
    import samediff
    from samediff.compiler.llvm.linking import compiled_count

    graph = samediff.load(path, threads=THREADS)
    graph.make_trainable()
    (y,) = graph.outputs
    error = y - graph.placeholder("target", y.shape)
    graph.training_config = samediff.TrainingConfig((error * error).mean(), samediff.Adam(RATE))
    compiled = set()

    def step(batch):
        loss = graph.fit_batch(batch)
        compiled.add(compiled_count())
        assert len(compiled) == 1, "a step after the first was compiled anew"
        return loss

    return lambda: [np.array([step(batch) for batch in batches])]


def torch_training(network, batches, compiles):
    torch, batches = pytorch(), list(map(_tensors, batches))
    _lay_out_weights(network)
    optimizer = torch.optim.Adam(network.parameters(), RATE, fused=True)

    def mean_squared_error(target, **inputs):
        return torch.nn.functional.mse_loss(network(*inputs.values()), target)

    loss_of = torch.compile(mean_squared_error) if compiles else mean_squared_error

    def step(batch):
        optimizer.zero_grad()
        loss = loss_of(**batch)
        loss.backward()
        optimizer.step()
        return loss.item()

    return lambda: [np.array([step(batch) for batch in batches])]


def pytorch():
    import torch

    torch.set_num_threads(THREADS)
    return torch


def _tensors(arrays):
    return {name: _channels_last(pytorch().from_numpy(array)) for name, array in arrays.items()}


def _lay_out_weights(network):
    for weight in network.parameters():
        weight.data = _channels_last(weight.data)


def _channels_last(x):
    """Images, volumes and filters go in the layout that PyTorch's convolutions are quickest in."""
    layouts = {4: pytorch().channels_last, 5: pytorch().channels_last_3d}
    return x.to(memory_format=layouts[x.ndim]) if x.ndim in layouts else x


ONNX_ENGINES = {
    "samediff": samediff_inference,
    "onnxruntime": onnxruntime_inference,
    "openvino": openvino_inference,
}
