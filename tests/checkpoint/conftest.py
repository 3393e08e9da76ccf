import pytest

from tests.checkpoint.runs import train
from tests.ranks import run


@pytest.fixture(scope="session")
def unbroken():
    """The weights after the 8 steps of `train`, on two replicas that never save."""
    return run(train, 2, None, ckpt_path=None)[0][0]
