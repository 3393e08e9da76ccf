"""Reads the scalars in one of TensorBoard's event files."""

import struct
from collections import defaultdict
from functools import cache
from typing import Any

from google.protobuf import descriptor_pb2, message_factory
from google.protobuf.message import DecodeError

from lightning_diloco.command.report.run_log import CLOCK, Metrics, Series

# A record is its length and a checksum of that, the event, and another checksum.
_HEAD = struct.Struct("<Q4x")
_TAIL_BYTES = 4
# The fields that scalars need: by message, each one's name, number and type.
_MESSAGES = {
    "Event": [("wall_time", 1, "DOUBLE"), ("step", 2, "INT64"), ("summary", 5, "Summary")],
    "Summary": [("values", 1, "Value")],
    "Value": [("tag", 1, "STRING"), ("number", 2, "FLOAT")],
}


@cache
def _event_class() -> Any:
    fields = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="diloco_events.proto", package="diloco")
    for message_name, members in _MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for name, number, kind in members:
            label = fields.LABEL_REPEATED if name == "values" else fields.LABEL_OPTIONAL
            typed = (
                {"type": "TYPE_MESSAGE", "type_name": f".diloco.{kind}"}
                if kind in _MESSAGES
                else {"type": f"TYPE_{kind}"}
            )
            message.field.add(name=name, number=number, label=label, **typed)
    return message_factory.GetMessages([file])["diloco.Event"]


def read_events(data: bytes, url: str) -> Metrics:
    """Return the scalars. A last record that a live or killed run has only begun is left out."""
    event = _event_class()()
    steps, values = defaultdict(list), defaultdict(list)
    began_at = None
    position = 0
    while position + _HEAD.size <= len(data):
        start = position + _HEAD.size
        stop = start + _HEAD.unpack_from(data, position)[0]
        if position and stop + _TAIL_BYTES > len(data):
            break
        try:
            if stop > len(data):
                raise DecodeError
            event.ParseFromString(data[start:stop])
        except DecodeError:
            raise ValueError(f"{url} is damaged at byte {position}, or is not TensorBoard's. Leave it out.") from None
        began_at = began_at or event.wall_time
        step = event.step
        for value in event.summary.values:
            # Lightning logs "hp_metric" at step 0 whenever it starts, which would hide that a run was resumed.
            if value.HasField("number") and (tag := value.tag) != "hp_metric":
                steps[tag].append(step)
                values[tag].append(value.number)
                steps[CLOCK].append(step)
                values[CLOCK].append(event.wall_time - began_at)
        position = stop + _TAIL_BYTES
    return {str(tag): Series.of(steps[tag], values[tag]) for tag in steps}
