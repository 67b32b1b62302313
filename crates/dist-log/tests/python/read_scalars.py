"""Prints a folder's scalars as JSON, once for each of the two readers in TensorBoard's package."""

import json
import sys

from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator
from tensorboard.util.tensor_util import make_ndarray

# Scripts use this one.
reader = event_accumulator.EventAccumulator(sys.argv[1]).Reload()
curves = {
    tag: [(point.step, point.value) for point in reader.Scalars(tag)]
    for tag in reader.Tags()["scalars"]
}
print(json.dumps(curves, sort_keys=True))

# The web server uses this one.
reader = plugin_event_accumulator.EventAccumulator(sys.argv[1]).Reload()
curves = {
    tag: [(point.step, make_ndarray(point.tensor_proto).item()) for point in reader.Tensors(tag)]
    for tag in reader.PluginTagToContent("scalars")
}
print(json.dumps(curves, sort_keys=True))
