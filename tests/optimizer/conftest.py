from tests.optimizer.fixtures import auto, calls, client, unmeasured  # noqa: F401
