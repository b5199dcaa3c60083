import os
from pathlib import Path

import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"


@pytest.fixture(params=["reference", "compiled"])
def backend(request):
    return request.param


@pytest.fixture(scope="session")
def shared():
    """The folder of outside test sets beside the checkout."""
    folder = Path(__file__).parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("needs the folder ../shared")
    return folder
