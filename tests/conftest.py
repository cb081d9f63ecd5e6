import os
import tarfile
from pathlib import Path

import pytest
from hypothesis import settings

FIXTURES = Path(__file__).parent / "fixtures"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["DLMJAX_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def public_data():
    """The folder of public data sets, which are not in the repository."""
    default = Path(__file__).parents[2] / "shared" / "data"
    folder = Path(os.environ.get("DLMJAX_TEST_DATA", default))
    if not folder.is_dir():
        give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        give_up(f"no public data in {folder}; set DLMJAX_TEST_DATA")
    return folder


@pytest.fixture(scope="session")
def bbq_folder(public_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bbq")
    with tarfile.open(public_data / "bbq.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder / "bbq"
