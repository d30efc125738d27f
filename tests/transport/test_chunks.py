import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sedna_like.transport.chunks import (
    CHUNK_BYTES,
    BrokenTransferError,
    Download,
    checked_data,
    frames,
)
from sedna_like.transport.v1 import federation_pb2 as pb
from sedna_like.weights.packing import Payload

DATA = np.random.default_rng(0).integers(0, 256, 2 * CHUNK_BYTES + 300, np.uint8)


@settings(max_examples=40)
@given(st.integers(0, len(DATA)), st.sampled_from([pb.WorkerMessage, pb.AggregatorMessage]))
def test_frames_are_messages_that_carry_the_rest_from_any_offset(offset, envelope):
    received = DATA[:offset].tobytes()
    for frame in frames(DATA, offset):
        received += checked_data(envelope.FromString(frame).chunk, len(received), len(DATA))
    assert received == DATA.tobytes()


@given(st.integers(1, 100 * 8))
def test_any_flipped_bit_of_data_is_caught(bit):
    frame = bytearray(next(frames(DATA[:101], 0)))
    frame[-1 - bit // 8] ^= 1 << bit % 8
    with pytest.raises(BrokenTransferError, match="checksum"):
        checked_data(pb.WorkerMessage.FromString(bytes(frame)).chunk, 0, 101)


@pytest.mark.parametrize(("received", "size"), [(1, 200), (0, 99)])
def test_a_chunk_out_of_place_is_caught(received, size):
    chunk = pb.WorkerMessage.FromString(next(frames(DATA[:100], 0))).chunk
    with pytest.raises(BrokenTransferError, match="does not continue"):
        checked_data(chunk, received, size)


def test_a_download_whose_whole_does_not_match_starts_again():
    download = Download(Payload.of(DATA[:4]).digest, 4)
    download.append(DATA[1:5].tobytes())
    with pytest.raises(BrokenTransferError, match="digest"):
        download.payload()
    download.append(DATA[:4].tobytes())
    assert download.payload().data.tolist() == DATA[:4].tolist()
