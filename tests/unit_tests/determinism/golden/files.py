"""Small runs, golden files and event files, written without the code under test."""

import json
import struct

import numpy as np
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter


def lines(count=20):
    return {
        step: {
            "lm loss": float(np.float32(5 / step**0.1)),
            "grad-norm": float(np.float32(2 + 1 / step)),
            "params-norm": float(np.float32(31.2 + step / 7)),
            "num-zeros": 100 + step,
            "state": f"{step:016x}",
        }
        for step in range(1, count + 1)
    }


def next_float32(value):
    return struct.unpack("<f", struct.pack("<I", struct.unpack("<I", struct.pack("<f", value))[0] + 1))[0]


def write_run(folder, steps, status="finished"):
    folder.mkdir(parents=True)
    (folder / "run.json").write_text(json.dumps({"format_version": 1, "status": status}))
    (folder / "steps.jsonl").write_text("".join(json.dumps({"step": n, **steps[n]}) + "\n" for n in steps))
    return folder


def write_events(path, steps, start_time=0.0):
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "wb") as file:
        writer = RecordWriter(file)
        writer.write(Event(wall_time=start_time, file_version="brain.Event:2").SerializeToString())
        for step, line in steps.items():
            for name, value in line.items():
                for tag, at in ((name, step), (f"{name} vs samples", 8 * step)) if name != "state" else ():
                    event = Event(wall_time=start_time + step, step=at)
                    event.summary.value.add(tag=tag, simple_value=value)
                    writer.write(event.SerializeToString())
    return path


def write_json(path, document):
    path.write_text(json.dumps(document, indent=4))
    return path


def unmarked(values):
    """A metric as Megatron-LM writes it."""
    return {"start_step": min(values), "end_step": max(values), "step_interval": 1, "values": values}
