import pytest

from tests.rigs.routers import KINDS


@pytest.fixture
def router(request, anvil):
    """A running router of the kind that the test is parametrised with."""
    running = KINDS[request.param](anvil)
    try:
        running.start()
        yield running
    finally:
        running.close()
