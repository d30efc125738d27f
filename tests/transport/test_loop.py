import asyncio
import sys

import pytest

from sedna_like.errors import JobError
from sedna_like.transport.loop import in_background, run_blocking


def test_an_exit_in_the_background_is_an_error_and_no_hang():
    with pytest.raises(JobError, match=r"sys\.exit\(3\)"):
        run_blocking(lambda _: asyncio.wait_for(in_background(sys.exit, 3), 30))
