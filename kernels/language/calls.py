"""Turns a CPU kernel into a function that is called by its address, and provides calls and atomics to run those."""

import re
from collections.abc import Callable
from typing import Any

from dpprims.kernels.language.arguments import KERNEL_NAME
from dpprims.kernels.language.functions import builder, inline
from dpprims.kernels.language.llvm import ir
from dpprims.kernels.language.values import I32, I64, Value, as_value, call
from dpprims.kernels.language.views import Index, View, load
from dpprims.selector import DType

# The groups are a kernel's parameters, its metadata, and its entry label with the allocas that follow.
_HEAD = re.compile(
    rf"^define spir_kernel void @{KERNEL_NAME}\((.*?)\) (?:#\d+ )?(!.*) {{\n(\w+:\n(?:.* = alloca .*\n)*)", re.M
)
_WORDS = "i64 addrspace(1)*"


def as_function(text: str) -> str:
    """Rewrite the LLVM IR of a kernel with single-item work-groups as a function of (table, item, item count).

    The function loads its other arguments from the words before the table, going backwards. The module's kernel is
    replaced by one that only stores the function's address.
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
def call_at(address: Any, *arguments: Any) -> Any:
    """Call a function that `as_function` made, or a C function, with 64-bit arguments. Returns its `int`, if any."""
    function = builder().inttoptr(address.ir, ir.FunctionType(I32, [I64] * len(arguments)).as_pointer())
    return Value(builder().call(function, [as_value(each).ir for each in arguments], cconv="spir_func")).to(DType.INT64)


@inline
def address_at(view: View, index: Index) -> Any:
    return Value(builder().ptrtoint(view.address(index).ir, I64))


def _atomic(operation: str) -> Callable[[View, Index, int], int]:
    def update(view: View, index: Index, value: int) -> Any:
        return Value(builder().atomic_rmw(operation, view.address(index).ir, as_value(value).ir, "seq_cst"))

    return inline(update)


# Each updates an int64 and returns its previous value.
atomic_add, atomic_max = _atomic("add"), _atomic("max")


@inline
def atomic_load(view: View, index: Index) -> Any:
    """Load a word atomically. On x86, a volatile load of an aligned word is enough."""
    return load(view, index, ordered=True)


@inline
def store_fence() -> None:
    """Make streaming stores visible to other cores before any later store."""
    call("llvm.x86.sse.sfence", ir.VoidType())


@inline
def pause() -> None:
    """Tell the CPU that this is a spin loop."""
    call("llvm.x86.sse2.pause", ir.VoidType())
