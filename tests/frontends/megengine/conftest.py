import pytest


@pytest.fixture(params=["auto", "portable"])
def backend(request):
    return request.param
