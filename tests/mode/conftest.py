import pytest

pytest.register_assert_rewrite("tests.mode.site", "tests.mode.forked")

from tests.mode.site import Site  # noqa: E402


@pytest.fixture
def site(tmp_path, pacer_binary):
    host = Site(tmp_path, pacer_binary)
    yield host
    host.close()


@pytest.fixture
def routed(site):
    site.start_router()
    return site
