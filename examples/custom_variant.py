"""Registers a variant of our own: `scale` on matrices, with one work-item for each row."""

from typing import Any

import dpnp

import dpprims as dp
from dpprims.kernels.language import item_count, item_id, kernel, run
from dpprims.selector import BEST, Constants, Device, Loop, Params, ParamsKey, Planner, Variant, item_each


@kernel
def scale_rows(c: Constants, operands: Any, rows: int, columns: int) -> None:
    for row in range(item_id(), rows, item_count()):
        for column in range(columns):
            run(c.program, operands, (row, column))  # the scale, and whatever bias and activation the call has


def validate(params: Params[Loop], device: Device) -> str | None:
    shape = params.work.shape
    return None if len(shape) == 2 and shape[1] <= 8 else "takes only matrices of up to 8 columns"


def plan(params: Params[Loop], planner: Planner) -> None:
    program, operands = params.work.as_program()
    rows, columns = params.work.shape
    planner.launch(scale_rows, item_each(planner.device, rows), Constants(program=program), operands, rows, columns)


key = ParamsKey(input_types=frozenset({"float32"}), input_layouts=frozenset({"bf"}))
dp.register_variant("scale", Variant("narrow_rows", key, plan, BEST, validate))

x, factor = dpnp.arange(-3, 3, dtype="float32").reshape(2, 3), dpnp.asarray([1, 10, 100], dtype="float32")
print(dp.explain("scale", x, factor, activation="relu"))
print(dp.scale(x, factor, activation="relu"))
print(dp.explain("scale", x.astype("float16"), factor))
