import sys
from pathlib import Path

import jax
import pytest

from tabloop_jax import compiling
from tests.helpers import lowerings


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(("limit", "compilations"), [(b"1000000000", 0), (b"10", 1)])
def test_programs_are_dropped_only_near_the_limit_on_mappings(monkeypatch, limit, compilations):
    (program := jax.jit(lambda x: x + 1))(1)
    read = Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda p: limit if "max_map" in p.name else read(p))
    compiling.make_room()
    with lowerings() as seen:
        assert int(program(1)) == 2
    assert len(seen) == compilations
