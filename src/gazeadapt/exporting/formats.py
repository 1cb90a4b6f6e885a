"""Writes a traced graph as ONNX or as a .pt2 archive, and opens the file again."""

import io
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor
from torch.export import ExportedProgram

from gazeadapt._extras import import_extra
from gazeadapt.exporting.graph import OUTPUT

Runner = Callable[..., Tensor]
# Fixed, so that the file does not depend on the version of torch. It is the first with antialiased resizing.
OPSET = 18
ONNX_MODULES = ("onnx", "onnxscript", "onnxruntime")
MAX_ONNX_BYTES = 2**31 - 2**24


def write_onnx(program: ExportedProgram, names: list[str], path: Path) -> Runner:
    """Write one self-contained file, and return what runs it in ONNX Runtime."""
    onnx, onnxscript, runtime = (import_extra(module, "onnx") for module in ONNX_MODULES)
    if sum(tensor.nbytes for tensor in program.state_dict.values()) > MAX_ONNX_BYTES:
        raise ValueError("its weights are over 2 GB, the most that one ONNX file holds")
    converted = torch.onnx.export(
        program,
        input_names=names,
        output_names=[OUTPUT],
        dynamic_shapes=(tuple({0: "batch"} for _ in names),),
        opset_version=OPSET,
        verbose=False,
    )
    assert converted is not None
    # The exporter records each node's stack trace, with local paths.
    onnxscript.ir.passes.common.ClearMetadataAndDocStringPass()(converted.model)
    onnx.save(converted.model_proto, path, format="protobuf")

    options = runtime.SessionOptions()
    options.log_severity_level = 4
    session = runtime.InferenceSession(path, options, providers=["CPUExecutionProvider"])

    def run(*tensors: Tensor) -> Tensor:
        feed = {name: tensor.numpy() for name, tensor in zip(names, tensors, strict=True)}
        return torch.from_numpy(session.run([OUTPUT], feed)[0])

    return run


def write_pt2(program: ExportedProgram, names: list[str], path: Path) -> Runner:
    """Write the archive, and return the module that it opens as. Its inputs go by position, so `names` is not used."""
    # By default it would hold the example itself, and each node's stack trace with local paths.
    program.example_inputs = None
    for module in program.graph_module.modules():
        for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ():
            for key in ("stack_trace", "from_node"):
                node.meta.pop(key, None)
    torch.export.save(program, content := io.BytesIO())  # torch's own writer reports a full disk as a broken archive
    path.write_bytes(content.getvalue())
    return torch.export.load(path).module()


WRITERS = {".onnx": write_onnx, ".pt2": write_pt2}
