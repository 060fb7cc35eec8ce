"""Plugin registration, tested against the real Python source of `tensorrt.plugin`.

Standard TensorRT's libraries require a GPU host, so that source runs with TensorRT-RTX's types and with stubs for the
native classes that TensorRT-RTX lacks. The builder's callbacks are invoked in the order that the source documents.
"""

import enum
import importlib.util
import operator
import pathlib
import sys
import types

import pytest

from actforge.runtime.kernels.ptx import compile_plugin
from actforge.runtime.kernels.registration import register_plugin
from actforge.runtime.kernels.spec import KernelSpec


class Expression:
    def __init__(self, value):
        self.value = value


class Scalars(dict):
    nbSymExprs = 0


@pytest.fixture
def tensorrt(monkeypatch):
    rtx, bindings = pytest.importorskip("tensorrt_rtx"), importlib.util.find_spec("tensorrt_bindings")
    if bindings is None:
        pytest.skip("needs the source of tensorrt.plugin")
    trt, creators = types.ModuleType("tensorrt"), {}
    vars(trt).update({name: value for name, value in vars(rtx).items() if not name.startswith("_")})
    for name in ("IPluginV3", "IPluginCreatorV3Quick", "ISymExpr"):
        setattr(trt, name, type(name, (), {}))
    for part in ("Core", "Build", "Runtime", "AOTBuild"):
        setattr(trt, f"IPluginV3Quick{part}", type(part, (), {}))
    trt.IDimensionExpr, trt.DimsExprs = Expression, lambda length: [None] * length
    trt.QuickPluginCreationRequest = enum.Enum("Request", "PREFER_JIT PREFER_AOT STRICT_JIT STRICT_AOT")
    trt.get_plugin_registry = lambda: types.SimpleNamespace(
        register_creator=lambda creator, namespace: creators.update({(creator.name, "1", namespace): creator}),
        get_creator=lambda *key: creators[key],
    )
    monkeypatch.setitem(sys.modules, "tensorrt", trt)
    source = pathlib.Path(bindings.origin).with_name("plugin") / "__init__.py"
    spec = importlib.util.spec_from_file_location("tensorrt_plugin", source)
    sys.modules[spec.name] = trtp = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(trtp)
    yield trt, trtp
    for name in [name for name in sys.modules if name.startswith(spec.name)]:
        del sys.modules[name]


@pytest.mark.parametrize(
    ("spec", "shapes", "expected_output", "expected_launch"),
    [
        (KernelSpec(formula="relu"), [(3, 1000)], ((3, 1000), "HALF"), (3, [2, 952])),
        (KernelSpec(formula="silu", gate="separate"), [(2, 4, 256)] * 2, ((2, 4, 256), "HALF"), (2, [2, 0])),
        (
            KernelSpec(formula="gelu", gate="first", width=11008, gain=(11008, 1), scale=0.5),
            [(400_001, 22016), (11008,)],
            ((400_001, 11008), "INT8"),
            (2_150_006, [2_150_005, 768]),
        ),
    ],
)
def test_plugin_reports_shapes_kernel_and_launch_parameters(tensorrt, spec, shapes, expected_output, expected_launch):
    trt, trtp = tensorrt
    compiled = compile_plugin("ours", spec, "sm90")
    register_plugin(trt, trtp, compiled)
    register_plugin(trt, trtp, compiled)
    creator = trt.get_plugin_registry().get_creator("ours", "1", "actforge")
    request = trt.QuickPluginCreationRequest.STRICT_AOT
    plugin = creator.create_plugin("ours", "actforge", [], trt.TensorRTPhase.BUILD, request)

    operations = {"SUM": operator.add, "SUB": operator.sub, "PROD": operator.mul, "FLOOR_DIV": operator.floordiv}
    builder = types.SimpleNamespace(
        constant=Expression, operation=lambda kind, a, b: Expression(operations[kind.name](a.value, b.value))
    )
    (dtype,) = plugin.get_output_data_types([trt.float16] * len(shapes), list(map(len, shapes)))
    inputs = [list(map(Expression, shape)) for shape in shapes]
    (shape,) = plugin.get_output_shapes(inputs, [], builder)
    assert (tuple(size.value for size in shape), dtype.name) == expected_output

    tensors = [trt.DynamicPluginTensorDesc() for _ in range(len(shapes) + 1)]
    for tensor, dims, kind in zip(
        tensors, [*shapes, expected_output[0]], [trt.float16] * len(shapes) + [dtype], strict=True
    ):
        tensor.desc.dims, tensor.desc.type, tensor.desc.format = trt.Dims(dims), kind, trt.TensorFormat.LINEAR
    parameters, scalars = types.SimpleNamespace(), Scalars()
    plugin.set_tactic(0)
    plugin.get_launch_params(inputs, tensors, len(shapes), parameters, scalars, builder)
    sizes = {name: size.expr.value for name, size in vars(parameters).items()}
    assert (sizes.pop("grid_x"), [scalar.expr.value for scalar in scalars.values()]) == expected_launch
    assert sizes == {"grid_y": 1, "grid_z": 1, "block_x": 128, "block_y": 1, "block_z": 1, "shared_mem": 0}
    assert {scalar.dtype for scalar in scalars.values()} == {trt.PluginArgDataType.INT32}
    descriptions = [tensor.desc for tensor in tensors]
    assert plugin.get_kernel(descriptions[:-1], descriptions[-1:]) == (compiled.entry, compiled.ptx.encode())
