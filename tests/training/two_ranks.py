"""Run by `mpiexec -n 2`."""

import dpnp
import numpy as np
import pytest
from mpi4py import MPI

import dpprims as dp

rank, generator = MPI.COMM_WORLD.rank, np.random.default_rng(0)
x, start = generator.standard_normal((12, 20), "f4"), generator.standard_normal((4, 20), "f4")
x, labels = dpnp.asarray(x), dpnp.arange(12) % 4


def loss(w, x, labels):
    return dp.softmax_loss(dp.fully_connected(x, w), labels)


alone, together = dpnp.asarray(start), dpnp.asarray(start + rank)
whole = dp.train_step(loss, alone, dp.SGD(0.1, 0.9))
shared = dp.train_step(loss, together, dp.SGD(0.1, 0.9), comm=MPI.COMM_WORLD)
for cut in (8, 8, 5, 12, 8):
    mine = slice(cut, None) if rank else slice(cut)
    assert float(shared(x[mine].copy(), labels[mine].copy())) == pytest.approx(float(whole(x, labels)), rel=1e-5)
with pytest.raises(ValueError if rank else RuntimeError, match="labels must be from 0 to 3"):
    shared(x, labels + rank)
np.testing.assert_allclose(together.asnumpy(), alone.asnumpy(), atol=1e-6)
print("agreed")
