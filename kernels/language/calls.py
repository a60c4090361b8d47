"""A CPU kernel as a function that another kernel calls by its address, and what cores need to take turns at that."""

import re
from collections.abc import Callable
from typing import Any

from llvmlite import ir

from dpprims.kernels.language.arguments import KERNEL_NAME
from dpprims.kernels.language.functions import builder, inline
from dpprims.kernels.language.values import I64, Value, as_value, call
from dpprims.kernels.language.views import Index, View

_HEAD = re.compile(
    rf"^define spir_kernel void @{KERNEL_NAME}\((.*?)\) (?:#\d+ )?(!.*) {{\n(\w+:\n(?:.* = alloca .*\n)*)", re.M
)
_WORDS = "i64 addrspace(1)*"


def as_function(text: str) -> str:
    """The LLVM IR of a kernel whose work-groups have one item, as a function of its table, its item and their count.

    Its other arguments lie in the words before the table, going backwards. The kernel that remains stores its address.
    """
    head = _HEAD.search(text)
    assert head
    (_, table), *others = (each.rsplit(" ", 1) for each in head[1].split(", "))
    loads = "".join(
        f"  %word.{n} = getelementptr i64, {_WORDS} {table}, i64 {-n}\n"
        f"  %cell.{n} = bitcast {_WORDS} %word.{n} to {kind} addrspace(1)*\n"
        f"  {name} = load {kind}, {kind} addrspace(1)* %cell.{n}\n"
        for n, (kind, name) in enumerate(others, 1)
    )
    function = f'define spir_func void @body({_WORDS} {table}, i64 %item, i64 %items) "referenced-indirectly" {{\n'
    body = text[head.end() :].replace("call spir_func i64 @_Z13get_global_idj(i32 0)", "add i64 %item, 0")
    body = body.replace("call spir_func i64 @_Z15get_global_sizej(i32 0)", "add i64 %items, 0")
    assert not re.search(r"call .*@_Z\d+(get_|barrier|sub_group)", body), "it would see its caller's work-group"
    locator = (
        f"define spir_kernel void @{KERNEL_NAME}({_WORDS} %address) {head[2]} {{\n"
        f"  store i64 ptrtoint (void ({_WORDS}, i64, i64)* @body to i64), {_WORDS} %address\n  ret void\n}}\n"
    )
    return text[: head.start()] + function + head[3] + loads + body + locator


@inline
def call_at(address: Any, *arguments: Any) -> None:
    """Call a function that `as_function` made, or one of the C library, with 64-bit `arguments`."""
    kind = ir.FunctionType(ir.VoidType(), [I64] * len(arguments))
    function = builder().inttoptr(address.ir, kind.as_pointer())
    builder().call(function, [as_value(each).ir for each in arguments], cconv="spir_func")


def _atomic(operation: str) -> Callable[[View, Index, int], int]:
    def combine(view: View, index: Index, value: int) -> Any:
        return Value(builder().atomic_rmw(operation, view.address(index).ir, as_value(value).ir, "seq_cst"))

    return inline(combine)


# On an int64. Each gives what was there, and all earlier stores land first.
atomic_add, atomic_max = _atomic("add"), _atomic("max")


@inline
def pause() -> None:
    """Tell the core that it only waits."""
    call("llvm.x86.sse2.pause", ir.VoidType())
