"""A shared model and its import, copied for each test that edits them."""

import shutil

import pytest

from tests.support.model_io_commands import run_kvpipe
from tests.support.model_io_models import save_model


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    directory = tmp_path_factory.mktemp("originals")
    source = save_model(directory / "hf", shared=[3], tie_word_embeddings=True)
    run_kvpipe("import", source, "--out", directory / "import")
    return directory


@pytest.fixture
def model(originals, tmp_path):
    return shutil.copytree(originals / "hf", tmp_path / "hf")


@pytest.fixture
def checkpoint(originals, tmp_path):
    return shutil.copytree(originals / "import", tmp_path / "import")
