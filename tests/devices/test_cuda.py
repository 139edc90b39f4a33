"""The real onnxruntime-gpu over stand-ins for CUDA. Placement and copies are real; values are not.

pip install --no-deps --target /some/folder onnxruntime-gpu
ORTLAB_TEST_CUDA=/some/folder python lab.py test --all tests/devices/test_cuda.py
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

WHEEL, HERE = os.environ.get("ORTLAB_TEST_CUDA"), Path(__file__).parent
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not WHEEL, reason="ORTLAB_TEST_CUDA is not set")]


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    """A folder in which each library that the provider needs is a link to one stand-in."""
    folder, source = tmp_path_factory.mktemp("cuda"), (HERE / "cuda_stand_ins.c").read_text()
    provider = Path(WHEEL, "onnxruntime/capi/libonnxruntime_providers_cuda.so").read_bytes()
    wanted = set(re.findall(rb"\0((?:__)?cu(?:da|dnn|blas|rand|fft)?[A-Z]\w+)(?=\0)", provider))
    wanted |= {name.lstrip(b"_") for name in wanted}  # The linker stores a name as the end of a longer one.
    for name in {each.decode() for each in wanted} - set(re.findall(r"(\w+)\(", source)):
        makes_handle = re.search(r"(Stream|Event|cublas|Lt|cudnn)Create", name)
        source += (
            f"int {name}(void **handle) {{ {'*handle = malloc(64);' if makes_handle else ''} return OK; }}\n"
        )
    command = ["cc", "-w", "-shared", "-fPIC", "-x", "c", "-", "-o", folder / "stand_in.so"]
    subprocess.run(command, input=source, text=True, check=True)
    for name in {b"libcudnn.so.9", *re.findall(rb"\0(libcu\w+\.so\.\d+)(?=\0)", provider)}:
        (folder / name.decode()).symlink_to("stand_in.so")
    return folder


def run(code, libraries="", wheel=WHEEL):
    """What the code prints, in a process of its own. An error of ortlab's is printed too."""
    paths = os.pathsep.join([str(wheel), str(HERE), str(HERE.parent), os.environ.get("PYTHONPATH", "")])
    script = (
        f"import ortlab, numpy as np\ntry: exec({code!r})\nexcept ortlab.Error as error: print(repr(error))"
    )
    child = subprocess.run(
        [sys.executable, "-W", "ignore", "-c", script],
        env=os.environ | {"PYTHONPATH": paths, "LD_LIBRARY_PATH": str(libraries)},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert child.returncode == 0, child.stderr[-2000:]
    return child.stdout.strip()


def test_no_loss_falls_back_to_the_cpu(libraries):
    code = """
labels, values = np.arange(8) % 3, np.ones((8, 3))
for loss, y in [("cross_entropy", labels), ("mse", values), ("bce", values), (ortlab.losses.Huber(), values)]:
    session = ortlab.Session(ortlab.toys.mlp([2, 4, 3]), loss, device="cuda")
    print(session.profile(np.ones((8, 2)), y, runs=1).on_cpu)"""
    assert run(code, libraries).split() == ["{}"] * 4


def test_steps_and_tokens_do_not_send_the_weights_again(libraries):
    code = """
import ctypes
from support import graph, normal
sent = ctypes.c_long.in_dll(ctypes.CDLL("stand_in.so"), "uploaded_bytes")
text = "g (int64[n, t] input_ids) => (float[n, t, 500] logits) "
text += "{ h = Gather(e, input_ids)  logits = MatMul(h, w) }"
model = ortlab.load(graph(text, e=normal(500, 250), w=normal(250, 500)))
generator, before = ortlab.Generator(model, device="cuda"), sent.value
generator.generate([[1]], max_new_tokens=10, eos_token_id=None)
print((sent.value - before) // 10**6)
session = ortlab.Session(ortlab.toys.mlp([500, 500, 2]), "mse", device="cuda")
for step in range(12):
    before = sent.value if step == 2 else before
    session.step(np.ones((1, 500)), np.ones((1, 2)))
print((sent.value - before) // 10**6)"""
    assert run(code, libraries).split() == ["1", "0"]  # Each model has a megabyte of weights.


START = "ortlab.Session(ortlab.toys.mlp([2, 2]), device={!r}); print('started')"


def test_what_is_missing_is_named(libraries):
    assert re.match(r"InstallationError.*GPU 3.*nvidia-smi", run(START.format("cuda:3"), libraries))
    assert re.match(r"InstallationError.*onnxruntime-gpu\[cuda,cudnn\]", run(START.format("cuda")))
    older = "import onnxruntime; onnxruntime.__version__ = '1.25.1'\n"
    assert "1.26 or later" in run(older + START.format("cuda"), libraries)


def test_libraries_from_pip_are_found(libraries, tmp_path):
    (tmp_path / "onnxruntime").mkdir()
    for entry in Path(WHEEL, "onnxruntime").iterdir():
        (tmp_path / "onnxruntime" / entry.name).symlink_to(entry)
    where = "import onnxruntime as ort\nfor parts in ort._get_nvidia_dll_paths(False): print('/'.join(parts))"
    for path in map(tmp_path.joinpath, run(where).split()):
        path.parent.mkdir(parents=True, exist_ok=True)
        command = ["cc", "-shared", "-x", "c", os.devnull, "-o", path, f"-Wl,-soname,{path.name}"]
        subprocess.run([*command, "-Wl,--no-as-needed", "-x", "none", libraries / "stand_in.so"], check=True)
    (tmp_path / "libcuda.so.1").symlink_to(libraries / "stand_in.so")  # The driver is the system's.
    assert run(START.format("cuda"), libraries=tmp_path, wheel=tmp_path) == "started"
