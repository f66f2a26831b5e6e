import pytest
from bundle_cases import text_cascade

import neuroevo


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def text_bundle(tmp_path_factory):
    return neuroevo.export_bundle(text_cascade(), tmp_path_factory.mktemp("text"))
