"""Export a selector as an ONNX model, and pick kernels for a file of sizes in ONNX Runtime."""

import argparse
import json

import onnxruntime

import mlp_select as ms

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("selector", help="a selector folder, or a library, logic or runtime file")
parser.add_argument("sizes", help="a size list, call log or profile")
parser.add_argument("-o", "--output", required=True, help="the model to write")
args = parser.parse_args()

sizes = ms.read_workload(args.sizes).sizes
ms.export(args.selector, args.output, to="onnx")

# From here on, the model is all that is needed.
session = onnxruntime.InferenceSession(args.output, providers=["CPUExecutionProvider"])
metadata = session.get_modelmeta().custom_metadata_map
names = dict(zip(json.loads(metadata["table"]), json.loads(metadata["kernels"]), strict=True))
(picks,) = session.run(["pick"], {"sizes": sizes})
for size, index in zip(sizes.tolist(), picks.tolist(), strict=True):
    print(size, names.get(index, "(none)"))
