"""Loads a timeline with the message definitions in PyPI's `perfetto`.

That package's trace processor is a program that it downloads on first use, so no test runs it.
"""

import sys
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

# Where ./dev installs it.
sys.path += map(str, Path(__file__).resolve().parents[2].glob("build/perfetto/lib/*/site-packages"))
try:
    from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import Trace, TrackEvent
except ImportError:
    print("needs PyPI's perfetto, which ./dev test installs")
    sys.exit(77)


@dataclass
class Event:
    name: str
    arguments: dict[str, int | str]
    start: int
    end: int
    track: int


def load(path: Path) -> dict[tuple[str, ...], list[Event]]:
    """The events in order, by the names of their track and those above it."""
    trace = Trace.FromString(path.read_bytes())
    size = trace.ByteSize()
    trace.DiscardUnknownFields()
    assert trace.ByteSize() == size, "Perfetto does not know some field"
    names, events, open_slices = {0: ()}, defaultdict(list), {}
    free_from = defaultdict(int)
    for packet in trace.packet:
        assert packet.trusted_packet_sequence_id
        if packet.HasField("track_descriptor"):
            track = packet.track_descriptor
            assert track.uuid not in names and isinstance(track.name, str)
            names[track.uuid] = (*names[track.parent_uuid], track.name)
            continue
        event, time = packet.track_event, packet.timestamp
        track = event.track_uuid
        assert 0 < time < 2**63
        if event.type == TrackEvent.TYPE_SLICE_END:
            ended = open_slices.pop(track)
            assert ended.start <= time
            ended.end = free_from[track] = time
            continue
        arguments = {a.name: getattr(a, a.WhichOneof("value")) for a in event.debug_annotations}
        events[names[track]].append(Event(event.name, arguments, time, time, track))
        if event.type != TrackEvent.TYPE_INSTANT:
            assert event.type == TrackEvent.TYPE_SLICE_BEGIN
            assert track not in open_slices and free_from[track] <= time, "slices overlap"
            open_slices[track] = events[names[track]][-1]
    assert not open_slices
    return dict(events)
