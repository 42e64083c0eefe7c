import pytest

from hf_models import make_batch, make_model, patched_twin


@pytest.fixture
def model():
    return make_model()


@pytest.fixture
def twin(model):
    return patched_twin(model)


@pytest.fixture
def batch():
    return make_batch()
