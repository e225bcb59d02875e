"""Runs the graph that the SDK's CSX backend traced, `torch.mlir`, with torch's CPU kernels.

It has the SDK's own casts and state. It is not what the compiler makes of them, nor a wafer.
"""

import re

import torch

TYPES = {
    "f64": torch.float64,
    "f32": torch.float32,
    "bf16": torch.bfloat16,
    "si64": torch.int64,
    "si32": torch.int32,
    "ui8": torch.uint8,
    "i1": torch.bool,
}
_TENSOR = r"!torch\.vtensor<\[([\d,]*)\],(\w+)>"
_WORDS = {"true": True, "false": False}


def _attribute(name, text):
    found = re.search(rf'{name} = (?:"([^"]*)"|dense<([^>]*)>|(\d+))', text)
    return found and found[found.lastindex]


def _number(text, kind):
    if text.startswith("0x"):  # an infinity, by its bits
        return torch.frombuffer(bytearray.fromhex(text[2:])[::-1], dtype=kind).item()
    if text in _WORDS:
        return _WORDS[text]
    return float(text) if kind.is_floating_point else int(text)


class Graph:
    def __init__(self, text):
        head, *body = [line.strip() for line in text.splitlines()[1:] if line.startswith("  ")]
        arguments, results = head.split(") -> (")
        self.inputs, self.weights, self.constants, self.outputs = {}, {}, {}, {}
        for value, shape, kind, more in re.findall(rf"(%\w+): {_TENSOR} (\{{.*?\}})", arguments):
            shape, kind = [int(size) for size in shape.split(",") if size], TYPES[kind]
            if name := _attribute("cs.input_name", more):
                self.inputs[name] = (value, shape, kind)
            elif number := _attribute("tf.parameter_value", more):
                self.constants[value] = torch.full(shape, _number(number, kind), dtype=kind)
            else:
                name = _attribute("tf.resource_name", more)
                self.weights[name] = (value, shape, kind)
                if position := _attribute("tf.aliasing_output", more):
                    self.outputs[name] = int(position)
        for position, result in enumerate(results.split("!torch.vtensor")[1:]):
            if name := _attribute("cs.output_name", result):
                self.outputs[name] = position
        self.lines = [line.partition(" loc(")[0] for line in body]

    def step(self, tensors):
        """The new weights and the fetched tensors, by name."""
        values = dict(self.constants)
        for name, (value, _, _) in {**self.weights, **self.inputs}.items():
            values[value] = tensors[name]
        for line in self.lines:
            if line.startswith("return"):
                results = [values[name] for name in re.findall(r"%[\w.$-]+", line)]
                return {name: results[position] for name, position in self.outputs.items()}
            names, operator, rest = re.match(r"(.*?) = \"?([\w.]+)\"?(.*)", line).groups()
            given = [values[name] for name in re.findall(r"%[\w.$#-]+", rest.partition(" : ")[0])]
            result = _apply(operator, given, rest)
            if ", " in names:
                values.update(zip(names.split(", "), result))
            elif ":" in names:
                values.update({f"{names.split(':')[0]}#{n}": part for n, part in enumerate(result)})
            else:
                values[names] = result
        raise AssertionError("the graph returns nothing")


def _apply(operator, given, rest):
    _, family, name = operator.split(".", 2)
    if family == "constant":
        word = rest.strip()
        if name in ("int", "float", "bool"):
            return _number(word, torch.float64 if name == "float" else torch.int64)
        return {"none": None, "device": "cpu", "str": word.strip('"')}[name]
    if family == "prim":
        return given[0] if name == "ListUnpack" else given
    kinds = [TYPES[kind] for _, kind in re.findall(_TENSOR, rest.rpartition("->")[2])]
    if name == "literal":
        return torch.tensor(_number(re.search("dense<(.*?)>", rest)[1], kinds[0]), dtype=kinds[0])
    if name in ("IntImplicit", "FloatImplicit", "ScalarImplicit"):
        return given[0].item()
    packet, _, overload = name.partition(".")
    kernel = getattr(getattr(torch.ops.aten, packet), overload or "default")
    arguments = list(zip(kernel._schema.arguments, given))
    # Values here never change, whatever a kernel does to its arguments.
    named = {a.name: v.clone() if isinstance(v, torch.Tensor) else v for a, v in arguments}
    if "layout" in named:
        named["layout"] = None
    result = kernel(*[named.pop(a.name) for a, _ in arguments if not a.kwarg_only], **named)
    if isinstance(result, torch.Tensor):
        return result.to(kinds[0])
    if isinstance(result, list):
        return result
    return [part if part is None else part.to(kind) for part, kind in zip(result, kinds)]
