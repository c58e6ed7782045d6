import importlib

import pytest


@pytest.fixture(scope="session")
def language():
    pytest.importorskip("torch")
    pytest.importorskip("transformers")
    return importlib.import_module("support.language")


@pytest.fixture
def one_thread(language):
    with language.architectures.one_thread():
        yield


@pytest.fixture(scope="session")
def llama(language, tmp_path_factory):
    return language.save("llama", tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def text(language, tmp_path_factory):
    """Two whole windows of 128 tokens, and a short one."""
    return language.write(tmp_path_factory.mktemp("text") / "text.txt", language.tokens(300))
