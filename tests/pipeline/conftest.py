from tests.optimizer.fixtures import calls, client, unmeasured  # noqa: F401
