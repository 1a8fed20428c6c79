import pytest

from tests.compatibility.recordings import recordings


@pytest.fixture(scope="module", params=recordings(), ids=lambda recording: recording.commit)
def recording(request):
    """Each release in turn."""
    return request.param
