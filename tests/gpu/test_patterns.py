"""Any training code gives, on GPUs, the weights of a plain serial loop on the CPU."""

import pytest

from tests.exactness.patterns import PATTERNS
from tests.exactness.test_patterns import CASES, SMALL_BUCKETS, check
from tests.exactness.under_harness import job
from tests.gpu import on_gpu

pytestmark = on_gpu


# A lazy module draws its weights from the GPU's generator, which the reference lacks.
@pytest.mark.parametrize(("name", "frequency"), [case for case in CASES if case[0] != "Lazy"])
def test_gives_the_serial_weights(group, name, frequency):
    # Each back end meets both sizes of bucket.
    settings = SMALL_BUCKETS if (frequency > 1) == (group.name == "horovod") else {}
    check(group.train(*job(PATTERNS[name], frequency, **settings)), name, frequency)
