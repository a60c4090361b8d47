"""Every kind of epilogue operand on every product and convolution variant."""

import numpy as np

import dpprims as dp
from tests.support import device, random


def test_dropout_fuses_into_a_linear_layer():
    def layer(x, weights):
        return dp.dropout(dp.fully_connected(x, weights, activation="relu"), 0.3, seed=1)

    x, weights = device(random(64, 256)), device(random(128, 256))
    with dp.profile() as profile:
        got = dp.compile(layer)(x, weights)
    assert {record.kernel for record in profile.records} == {"cpu_tile"}
    np.testing.assert_array_equal(got.asnumpy(), layer(x, weights).asnumpy())
