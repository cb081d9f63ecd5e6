"""Process-wide settings, and what the first run on a GPU machine may meet."""

import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import pytest

import dlmjax
from dlmjax.models import devices

TINY = Path(__file__).parent / "fixtures" / "llada-tiny"
OUT_OF_MEMORY = jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory\nBuffers:\n...")

USE_THE_LIBRARY = """
import ctypes, json, logging, os, sys
import jax
def settings():
    loggers = [logging.getLogger(name) for name in ("", "lm_eval")]
    filters = logging.getLogger("transformers").filters[:]
    return dict(jax.config.values), dict(os.environ), filters, [each.level for each in loggers]
calls, call = [], ctypes.CDLL.__getattr__
ctypes.CDLL.__getattr__ = lambda library, name: calls.append(name) or call(library, name)
jax.devices()
before = settings()
import dlmjax
for name in dlmjax.__all__:
    getattr(dlmjax, name)
dlmjax.load(sys.argv[1]).logits([1, 2, 3])
assert settings() == before and "mallopt" not in calls
dlmjax.configure()
"""
CONFIGURE_FIRST = """
import json, os, sys, dlmjax
dlmjax.configure()
assert "jax" not in sys.modules
import jax
"""
REPORT = """
names = "jax_compilation_cache_dir", "jax_persistent_cache_enable_xla_caches"
share = os.environ.get("XLA_PYTHON_CLIENT_MEM_FRACTION")
print(json.dumps([*map(jax.config.values.get, names), share]))
"""


def settings_after(code, **env):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("JAX_", "XLA_"))}
    env = inherited | {"JAX_PLATFORMS": "cpu"} | env
    done = subprocess.run([sys.executable, "-c", code + REPORT, TINY], env=env, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return json.loads(done.stdout)


@pytest.mark.parametrize("code", [USE_THE_LIBRARY, CONFIGURE_FIRST], ids=["last", "first"])
def test_only_configure_changes_the_process(code, tmp_path):
    found = settings_after(code, DLMJAX_CACHE=str(tmp_path))
    assert found == [str(tmp_path / "xla"), "none", "0.9"]


def test_configure_keeps_the_users_settings(tmp_path):
    own = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path), "XLA_CLIENT_MEM_FRACTION": "0.5"}
    assert settings_after(CONFIGURE_FIRST, **own) == [str(tmp_path), "none", None]


def test_running_out_while_loading_is_one_line(command, monkeypatch):
    def device_put(*_):
        raise OUT_OF_MEMORY

    monkeypatch.setattr(jax, "device_put", device_put)
    status, _, errors = command("generate", "Hello", f"--model={TINY}")
    assert status == 1
    assert errors.startswith("error: out of memory while loading") and errors.count("\n") == 1


@pytest.mark.parametrize(("jax_cuda", "with_torch"), [(12, False), (13, False), (13, True)])
def test_an_overwritten_cudnn_is_refused(tmp_path, monkeypatch, jax_cuda, with_torch):
    (tmp_path / "libcudnn.so.9").write_bytes(bytes(13))
    packages = {"nvidia_cudnn_cu12": 12, "nvidia_cudnn_cu13": 13, f"jax_cuda{jax_cuda}_plugin": 13}
    for name, size in packages.items():
        (folder := tmp_path / f"{name}-1.dist-info").mkdir()
        (folder / "RECORD").write_text(f"libcudnn.so.9,,{size}\n")
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    monkeypatch.setattr(devices, "has_nvidia_gpu", lambda: True)
    monkeypatch.delenv("JAX_PLATFORMS")
    if jax_cuda == 13 and not with_torch:
        assert devices.refuse_two_cudnns() is None
    else:
        with pytest.raises(dlmjax.DlmjaxError, match="overwritten"):
            devices.refuse_two_cudnns(with_torch)
