import pytest
from ranks import Pool


@pytest.fixture(scope="session")
def pool():
    workers = Pool()
    yield workers
    workers.stop()
