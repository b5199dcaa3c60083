"""`replace_onnxruntime` and `samediff exec`, each in a process of its own."""

import subprocess
import sys

import pytest
from session.models import SCALED

import samediff

PROGRAM = """
import importlib.metadata, importlib.util, multiprocessing, sys
import numpy as np
import onnxruntime as ort
from onnxruntime.capi.onnxruntime_pybind11_state import NoSuchFile

def answer(_=None):
    assert ort.InferenceSession.__module__.startswith("samediff")
    assert not [m for m in sys.modules if (getattr(sys.modules[m], "__file__", 0) or "").endswith(
        (".so", ".pyd")) and "onnxruntime" in m]
    return ort.InferenceSession("m.onnx").run(["z"], {"x": np.ones((1, 3), "f4")})[0]

if __name__ == "__main__":
    assert importlib.util.find_spec("onnxruntime")
    assert importlib.metadata.version("onnxruntime") == ort.__version__
    try:
        ort.InferenceSession("missing.onnx")
    except NoSuchFile:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            print(answer(), *pool.map(answer, [0]), *sys.argv[1:])
        sys.exit(7)
"""
# The real package stays on disk, but nothing finds it.
UNINSTALLED = """
import os, sys, sysconfig
packages = sysconfig.get_path("purelib")
os.mkdir("packages")
for name in os.listdir(packages):
    if not name.startswith("onnxruntime"):
        os.symlink(os.path.join(packages, name), os.path.join("packages", name))
sys.path[sys.path.index(packages)] = "packages"
"""


@pytest.fixture
def python(tmp_path):
    (tmp_path / "m.onnx").write_bytes(SCALED)
    (tmp_path / "program.py").write_text(PROGRAM)

    def run(*arguments, status=0):
        command = [sys.executable, *arguments]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == status, done.stderr
        return done.stdout.strip()

    return run


def test_exec_runs_a_script_and_its_workers_on_samediff(python):
    printed = python("-m", "samediff", "exec", "program.py", "--help", "-m", "a b", status=7)
    assert printed == "6.0 6.0 --help -m a b"


def test_exec_runs_a_module(python):
    assert python("-m", "samediff", "exec", "-m", "timeit", "-h").startswith("Tool for measuring")


def test_exec_names_a_missing_script(samediff):
    assert "nothing.py: there is no such script" in samediff("exec", "nothing.py", status=1).err


def test_a_package_beside_the_script_is_not_used(samediff, python, tmp_path):
    (tmp_path / "onnxruntime.py").write_text("raise SystemExit(9)")
    script = "import samediff; samediff.replace_onnxruntime(); import program"
    assert python("-c", f"{script}; print(program.answer())") == "6.0"
    assert "another onnxruntime" in samediff("exec", "program.py", status=1).err


def test_the_real_package_need_not_be_installed(python):
    script = """
import importlib.util, samediff
samediff.InferenceSession
assert importlib.util.find_spec("onnxruntime") is None
samediff.replace_onnxruntime()
samediff.replace_onnxruntime()
import multiprocessing, program
from onnxruntime.transformers.io_binding_helper import TypeHelper
print(program.answer(), importlib.metadata.version("onnxruntime") == program.ort.__version__)
print(TypeHelper.ort_type_to_numpy_type("tensor(double)").__name__)
"""
    assert python("-c", UNINSTALLED + script).split() == ["6.0", "True", "float64"]


def test_the_real_packages_python_tools_and_the_seed_serve(python):
    script = """
import numpy as np, onnx, samediff
samediff.replace_onnxruntime()
import onnxruntime as ort, program
from onnxruntime.quantization import QuantType, quantize_dynamic
program.answer()
text = '<ir_version: 8, opset_import: ["" : 18]>'
text += 'g () => (float[4] y) {y = RandomNormal<shape=[4]>()}'
def draw(seed):
    ort.set_seed(seed)
    return ort.InferenceSession(onnx.parser.parse_model(text)).run(None, {})[0].tolist()
memory = ort.OrtMemoryInfo("Cpu", ort.OrtAllocatorType.INVALID, 0, ort.OrtMemType.DEFAULT)
ort.create_and_register_allocator(memory, ort.OrtArenaCfg({"max_mem": 0}))
for refused in (ort.LoraAdapter, ort.AdapterFormat.read_adapter, ort.SparseTensor):
    try:
        print(refused())
    except samediff.SameDiffError:
        pass
print(draw(1) == draw(1) != draw(2))
"""
    assert python("-c", script) == "True"


def test_it_is_too_late_once_the_real_package_is_imported():
    pytest.importorskip("onnxruntime")
    with pytest.raises(samediff.SameDiffError, match="already imported"):
        samediff.replace_onnxruntime()
