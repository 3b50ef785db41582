import pytest

from gpuwatchd.diagnosis.logs import Classifier


@pytest.fixture(scope="session")
def classifier():
    return Classifier()


@pytest.fixture(scope="session")
def explain(classifier):
    """Diagnose a job from the text or bytes of its one log."""

    def run(log, **options):
        data = log if isinstance(log, bytes) else log.encode()
        return classifier.explain([("job.log", [data])], **options)

    return run
