"""Keeps a few operations out of XLA's fused kernels on a CPU, where fusing them costs time.

XLA takes sines and cosines for cheap, and repeats one in every kernel that reads it, though each
is a call to the C library for every element. And once the writes that draw a board's planes are
fused, they are no longer made in place: every cell branches on every plane.
"""

import math
from typing import Any

import jax
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func as func_dialect

_PREFIX = "unfused_"
_LARGEST_BOARDS = 2**17  # Cells. An unfused write copies its array.


def keep_unfused(lowered: jax.stages.Lowered) -> None:
    """Moves each such operation into a function that XLA may not inline.

    An optimisation barrier would not do: XLA drops those before it fuses.
    """
    module: Any = lowered.compiler_ir()
    if f"{_PREFIX}0" in ir.SymbolTable(module.operation):  # JAX caches modules.
        return
    found: list[ir.Operation] = []

    def visit(operation: ir.Operation) -> ir.WalkResult:
        if _fuses_badly(operation):
            found.append(operation)
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit)
    for number, operation in enumerate(found):
        with module.context, operation.location:
            _outline(module, operation, f"{_PREFIX}{number}")


def _fuses_badly(operation: ir.Operation) -> bool:
    if operation.name in ("stablehlo.sine", "stablehlo.cosine"):
        return ir.ShapedType(operation.result.type).rank > 0
    if operation.name != "stablehlo.scatter":
        return False
    written = ir.ShapedType(operation.result.type)
    are_boards = written.rank >= 4 and str(written.element_type) == "i1"  # [B, H, W, C] bool
    return are_boards and math.prod(written.shape) <= _LARGEST_BOARDS


def _outline(module: ir.Module, operation: ir.Operation, name: str) -> None:
    func: Any = func_dialect  # Its stubs lack the constructors that MLIR's Python layer adds.
    arguments, result = list(operation.operands), operation.result
    with ir.InsertionPoint(module.body):
        signature = [argument.type for argument in arguments], [result.type]
        function = func.FuncOp(name, signature, visibility="private")
    with ir.InsertionPoint(operation):
        call = func.CallOp(function, arguments)
    attributes: dict[str, ir.Attribute] = {"inlineable": ir.StringAttr.get("false")}
    call.attributes["mhlo.frontend_attributes"] = ir.DictAttr.get(attributes)
    result.replace_all_uses_with(call.result)

    body = function.add_entry_block()
    body.append(operation)
    for place, argument in enumerate(body.arguments):
        operation.operands[place] = argument
    with ir.InsertionPoint(body):
        func.ReturnOp([result])
