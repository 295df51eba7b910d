"""mpk inside another xDSL compiler, which has a dialect and a pass of its own.

Its dialect has one op, a soft cap. The compiler imports a torch module, caps the result, lowers that op to
mpk's, and lets mpk do the rest. The cap ends up in the epilogue of the module's last linear.
"""

from dataclasses import dataclass

import torch
from xdsl.context import Context
from xdsl.dialects.builtin import FloatAttr, ModuleOp, TensorType, f32
from xdsl.irdl import IRDLOperation, irdl_op_definition, operand_def, prop_def, result_def
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

import mpk
from mpk.dialects.tensor import ConstantOp, MapOp


@irdl_op_definition
class SoftCapOp(IRDLOperation):
    """limit * tanh(input / limit)"""

    name = "toy.soft_cap"
    input = operand_def(TensorType)
    limit = prop_def(FloatAttr)
    result = result_def(TensorType)


@dataclass(frozen=True)
class LowerToy(ModulePass):
    name = "lower-toy"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for cap in [inner for inner in op.walk() if isinstance(inner, SoftCapOp)]:
            limit = ConstantOp.scalar(cap.limit.value.data)
            scaled = MapOp("div", cap.input, limit.result)
            bent = MapOp("tanh", scaled.result)
            capped = MapOp("mul", bent.result, limit.result)
            Rewriter.replace_op(cap, [limit, scaled, bent, capped])


torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.ReLU(), torch.nn.Linear(128, 32)).bfloat16()
x = 4 * torch.randn(2, 64, dtype=torch.bfloat16)

ir = mpk.import_module(model, (x,))
end = ir.body.block.first_op.get_return_op()
cap = SoftCapOp(operands=end.operands, result_types=end.operand_types, properties={"limit": FloatAttr(0.5, f32)})
Rewriter.insert_op(cap, InsertPoint.before(end))
end.operands = [cap.result]

mpk.run_pipeline(ir, [LowerToy(), "mpk-pipeline"])
source = mpk.emit_cuda(ir)
assert "tanhf" in source
print(*source.splitlines()[:2], sep="\n")

y = mpk.load(ir, model.state_dict(), device="cpu")(x)
with torch.no_grad():
    torch.testing.assert_close(y, 0.5 * torch.tanh(model(x) / 0.5), atol=0.01, rtol=0.01)
print("The compiled program agrees with PyTorch.")
