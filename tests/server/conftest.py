import pytest

from devtools.server import SMALL, as_flags
from tests.support.server import running_server


@pytest.fixture(scope="session")
def server(seeded):
    """Warmed up, and with the same model and options as the `llm` fixture."""
    with running_server(seeded("llama"), *as_flags(SMALL), "--served-model-name", "tiny", "alias") as server:
        yield server
