import sys
from pathlib import Path

import pytest

# These tests drive the trainer with the trainer tests' own modules.
sys.path.append(str(Path(__file__).resolve().parents[1] / "trainer"))


@pytest.fixture(scope="session")
def corpus():
    from source_corpus import installed_corpus

    return installed_corpus()
