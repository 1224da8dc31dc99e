import gc
import os
import socket
import sys
from pathlib import Path

import pytest

SHARED = Path(__file__).resolve().parents[2] / "shared"

# Tests never reach W&B, and leave a core each to the two pytest workers.
os.environ.update(WANDB_MODE="disabled", WANDB_ERROR_REPORTING="false", OMP_NUM_THREADS="1")
# torch reads this once, and some tests use the GPU before featmix has set it.
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
os.environ.pop("FEATMIX_DATA", None)
os.environ.pop("FEATMIX_PLUGINS", None)
if sys.platform == "linux":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"  # ranks meet on loopback


@pytest.fixture(autouse=True, scope="session")
def _private_cache(tmp_path_factory):
    os.environ["FEATMIX_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def _no_real_downloads(monkeypatch):
    """Every source points at a loopback port that is ours and accepts nothing."""
    from featmix.data.download import SOURCES
    from featmix.tasks.speech.datasets import SOURCES as SPEECH_SOURCES

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for sources in (SOURCES, SPEECH_SOURCES):
            for name, source in sources.items():
                url = f"http://127.0.0.1:{closed.getsockname()[1]}/{source.archive}"
                monkeypatch.setitem(sources, name, source._replace(url=url))
        yield


@pytest.fixture(scope="session")
def real_data():
    if not (SHARED / "data").is_dir():
        pytest.skip("needs the real samples in ../shared/data")
    return SHARED / "data"


@pytest.fixture(scope="session")
def task_data(tmp_path_factory):
    """A root with tiny copies of each task's datasets."""
    from tests.tasks import corpora, scenes, sounds

    root = tmp_path_factory.mktemp("data")
    scenes.modelnet(root / "ModelNet10")
    sounds.speech_commands(root / "speech_commands")
    scenes.voc(root / "VOCdevkit")
    corpora.parallel(root / "text_folder")
    corpora.iwslt14(root / "iwslt14.tokenized.de-en")
    return root


@pytest.fixture(scope="session")
def pretrained_resnet18():
    """The name of timm's ResNet-18 weights, once they are in the local cache."""
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    except Exception as error:
        pytest.skip(f"needs resnet18.a1_in1k from Hugging Face: {type(error).__name__}")
    return "resnet18.a1_in1k"


@pytest.fixture(autouse=True)
def _gpu(request):
    """A test marked `gpu` gets the card if there is one, and else the emulated GPU."""
    if not (marker := request.node.get_closest_marker("gpu")):
        yield
        return
    import torch

    from tests import emulated_gpu

    if torch.cuda.is_available():
        yield
    elif not marker.kwargs.get("emulated", True):
        pytest.skip("needs a real GPU: Triton and NCCL are not emulated")
    elif reason := emulated_gpu.why_unavailable():
        pytest.skip(f"there is no GPU, and {reason}")
    else:
        with emulated_gpu.emulating():
            yield


def pytest_collection_finish():
    # Each job of a sweep collects garbage, and would walk through all of torch's modules.
    gc.freeze()


_collected_files = set()


def pytest_itemcollected(item):
    _collected_files.add(item.path)


@pytest.fixture
def collected_files():
    """Also those whose tests were then deselected."""
    return _collected_files


@pytest.fixture(autouse=True)
def forget_plugins():
    """Puts the process back as it was before any plugin: after each test, or when it is called."""
    from hydra.core.config_store import ConfigStore

    from featmix import plugins
    from featmix.registry import REGISTRIES

    def forget():
        for registry in REGISTRIES:
            for name in [name for name, entry in registry.items() if not entry.is_builtin]:
                del registry.entries[name]
                ConfigStore.instance().repo.get(registry.group, {}).pop(f"{name}.yaml", None)
        roots = {name.partition(".")[0] for name in plugins._sources}
        for name in (roots | plugins._sources.keys()) & sys.modules.keys():
            del sys.modules[name]
        plugins._sources.clear()
        plugins._plugins.clear()
        plugins._is_acting.clear()
        plugins.executed_files.clear()

    yield forget
    forget()


@pytest.fixture
def wandb_server(monkeypatch, tmp_path):
    """W&B's stand-in, which is all that the client knows of. Nobody is logged in."""
    import wandb

    from tests.runs.wandb_server import Server

    with Server() as wandb_server:
        for name in [name for name in os.environ if name.startswith("WANDB_")]:
            monkeypatch.delenv(name)
        for name in ("NETRC", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR", "WANDB_DIR"):
            monkeypatch.setenv(name, str(tmp_path / f".{name}"))
        monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
        monkeypatch.setenv("WANDB_BASE_URL", wandb_server.url)
        # The client would probe the machine, and may ask a cloud's metadata address.
        monkeypatch.setenv("WANDB__DISABLE_STATS", "true")
        monkeypatch.setenv("WANDB__DISABLE_META", "true")
        monkeypatch.setenv("WANDB__STATS_COREWEAVE_METADATA_BASE_URL", wandb_server.url)
        wandb.teardown()
        yield wandb_server
        wandb.teardown()
        wandb_server.shutdown()


@pytest.fixture
def wandb_login(wandb_server, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
    return wandb_server
