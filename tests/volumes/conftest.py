import contextlib

import databases
import mounts
import pytest


@pytest.fixture(scope="session")
def minio():
    with mounts.Minio() as minio:
        yield minio


@pytest.fixture
def bucket(minio):
    return minio.new_bucket()


@pytest.fixture
def machine(minio, bucket):
    """Makes mounts of the test's bucket, which are not started yet."""
    with contextlib.ExitStack() as stack:
        yield lambda *options: stack.enter_context(
            mounts.Mount(dict(minio.variables), "--bucket", bucket, *options)
        )


@pytest.fixture
def mount(machine):
    return machine().start()


@pytest.fixture(scope="session", params=["roundhouse", "mariadb"])
def database(request):
    with databases.Database(request.param) as database:
        yield database


@pytest.fixture
def sharer(machine, database):
    """Starts mounts of one new shared volume."""
    options = database.new_volume()
    return lambda *more: machine(*options, *more).start()
