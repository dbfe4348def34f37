import pytest

from tests.chromium import chromium, client_page
from tests.targets.litert.in_chromium import ChromiumRuntime
from tests.targets.litert.programs import PythonRuntime


@pytest.fixture(scope="module")
def chromium_runtime():
    files = {}
    with chromium() as browser, client_page(browser, files) as page:
        yield ChromiumRuntime(page, files)


@pytest.fixture(params=["python", "chromium"])
def runtime(request):
    return PythonRuntime() if request.param == "python" else request.getfixturevalue("chromium_runtime")
