import pytest

from tests.targets.litert.programs import PythonRuntime


@pytest.fixture(scope="session", params=["python"])
def runtime(request):
    return PythonRuntime()
