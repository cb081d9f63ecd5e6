import functools
import gc
import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
from hypothesis import settings

import dlmjax
from dlmjax.cli.main import main

FIXTURES = Path(__file__).parent / "fixtures"
# A copy, since `dlmjax.configure` adds to XLA_FLAGS.
STARTING_ENVIRONMENT = dict(os.environ)

optimized = pytest.mark.environment(XLA_FLAGS="")
"""For a test that computes for longer than it compiles."""

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    # Messages are wrapped if it is set, and `readline` sets it for child processes.
    os.environ.pop("COLUMNS", None)
    os.unsetenv("COLUMNS")
    # On a GPU, models default to bfloat16 and each process takes most of the memory.
    if config.getoption("markexpr") != "gpu":
        os.environ["JAX_PLATFORMS"] = "cpu"
        # Tiny models spend their time compiling.
        os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")


def pytest_pyfunc_call(pyfuncitem):
    marker = pyfuncitem.get_closest_marker("environment")
    if not marker or marker.kwargs.items() <= STARTING_ENVIRONMENT.items():
        return None
    inherited = {name: value for name, value in os.environ.items() if "PYTEST_" not in name}
    command = [sys.executable, "-m", "pytest", "-q", f"{pyfuncitem.path}::{pyfuncitem.name}"]
    subprocess.run(command, env=inherited | marker.kwargs, check=True)
    return True


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    # Workers share one, so that what one has compiled the other need not.
    root = tmp_path_factory.getbasetemp()
    os.environ["DLMJAX_CACHE"] = str(
        (root.parent if "PYTEST_XDIST_WORKER" in os.environ else root) / "cache"
    )
    dlmjax.configure()


@pytest.fixture(autouse=True)
def few_loaded_programs():
    # Each loaded program maps memory, and Linux ends a process at 65,530 mappings.
    mappings = Path("/proc/self/maps")
    if mappings.exists() and mappings.read_bytes().count(b"\n") > 35_000:
        sys.modules["jax"].clear_caches()
        gc.collect()


@pytest.fixture(scope="session")
def public_data():
    """The folder of public data sets, which are not in the repository."""
    default = Path(__file__).parents[2] / "shared" / "data"
    folder = Path(os.environ.get("DLMJAX_TEST_DATA", default))
    if not folder.is_dir():
        give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        give_up(f"no public data in {folder}; set DLMJAX_TEST_DATA")
    return folder


@pytest.fixture(autouse=True)
def reachable_hub(request):
    if request.node.get_closest_marker("hub") and os.environ.get("CI") != "true":
        from dlmjax.models.checkpoint import Checkpoint

        try:
            Checkpoint("HuggingFaceTB/SmolLM2-135M-Instruct")
        except dlmjax.DlmjaxError as error:
            pytest.skip(str(error))


@pytest.fixture(scope="session")
def bbq_folder(public_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bbq")
    with tarfile.open(public_data / "bbq.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder / "bbq"


@pytest.fixture(scope="session")
def tiny_model():
    """`tiny_model("llada")` or `tiny_model("dream")`: a reference model, loaded once."""
    return functools.cache(lambda family: dlmjax.load(FIXTURES / f"{family}-tiny"))


@pytest.fixture(scope="session", params=["llada", "dream"])
def family(request):
    return request.param


@pytest.fixture(scope="session")
def model(tiny_model, family):
    return tiny_model(family)


@pytest.fixture
def compilations():
    """A list that grows by one for each program compiled."""
    import jax

    events = []

    def record(event, duration, **details):
        if event == "/jax/core/compile/backend_compile_duration":
            events.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(record)
    yield events
    jax.monitoring.unregister_event_duration_listener(record)


@pytest.fixture(scope="session")
def bbq_items(bbq_folder):
    from dlmjax.data.sources import load_items

    return load_items(bbq_folder)


@pytest.fixture
def pretend_cudnn(monkeypatch):
    """Let cuDNN's attention be traced and lowered, as if for an H100."""
    from jax._src.cudnn import fused_attention_stablehlo as cudnn

    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91000)
    monkeypatch.setattr(cudnn, "check_compute_capability", lambda wanted: float(wanted) <= 9)


@pytest.fixture(scope="session")
def reference_prompts():
    """Distinct prompts of several lengths, of the kind that the reference models were taught."""
    lines = (FIXTURES / "llada-expected/generations.jsonl").read_text().splitlines()
    return list(dict.fromkeys(json.loads(line)["prompt"] for line in lines))


@pytest.fixture(scope="session")
def altered_checkpoint(tmp_path_factory):
    """`altered_checkpoint("llada", alibi=True)`: a reference model with its config changed."""

    def alter(family, **changes):
        folder = tmp_path_factory.mktemp("model") / family
        shutil.copytree(FIXTURES / f"{family}-tiny", folder)
        config = folder / "config.json"
        without_code = {"auto_map": None} if "model_type" in changes else {}
        config.write_text(json.dumps(json.loads(config.read_text()) | without_code | changes))
        return folder

    return alter


@pytest.fixture(scope="session")
def causal_model(altered_checkpoint):
    """Dream's tensors are Qwen2's, so they also make a causal model."""
    return dlmjax.load(altered_checkpoint("dream", model_type="qwen2"))


@pytest.fixture
def command(monkeypatch, capsys):
    """Run `dlmjax ...` in this process; gives its exit status, output and errors."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["dlmjax", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return run
