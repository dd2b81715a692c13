import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from support import Blob, Datum

from convert.formats.base import Packer
from convert.formats.caffe import datum
from convert.picture import Picture
from convert.workers.ring import SlotFiller

labels = st.integers(-(2**31), 2**31 - 1)
shapes = st.tuples(st.sampled_from([1, 3]), st.integers(1, 140), st.integers(1, 140))


def record(picture, label):
    filler = SlotFiller(memoryview(b""), Packer())
    datum.serialize(picture, label, lambda size: filler.allocate(0, size))
    return bytes(filler.spilled[0])


@given(shapes, labels)
def test_raw_records_are_protobufs_bytes(shape, label):
    planes = np.random.RandomState(0).randint(0, 256, shape, np.uint8)
    ours = record(Picture(shape, planes.transpose(1, 2, 0).copy()), label)
    sides = dict(zip(("channels", "height", "width"), shape, strict=True))
    theirs = Datum(**sides, data=planes.tobytes(), label=label, encoded=False)
    assert ours == theirs.SerializeToString()
    parsed = datum.parse(ours)
    assert (parsed.shape, bytes(parsed.data), parsed.label) == (shape, planes.tobytes(), label)


@given(st.binary(min_size=1, max_size=300), labels)
def test_encoded_records_are_protobufs_bytes(file, label):
    ours = record(Picture((3, 1, 1), None, file), label)
    assert ours == Datum(data=file, label=label, encoded=True).SerializeToString()


TAGS = [bytes([field << 3 | wire]) for field in (0, 4, 5, 6, 9) for wire in (0, 1, 2, 3, 5)]
NOISE = st.sampled_from([*TAGS, b"\1", b"\4", b"four", b"\x80" * 4, b"\x7f"]) | st.binary(
    max_size=2
)


@settings(max_examples=2000)
@given(st.lists(NOISE, max_size=6).map(b"".join))
def test_noise_is_refused_or_read_as_protobuf_reads_it(noise):
    whole = Datum(data=b"file", encoded=True).SerializeToString() + noise
    try:
        ours = datum.parse(whole)
    except ValueError:
        return
    theirs = Datum.FromString(whole)  # Which raises, if we took what protobuf rejects.
    assert (bytes(ours.data), ours.label) == (theirs.data, theirs.label)


@given(shapes)
def test_the_mean_is_a_blob(shape):
    mean = np.random.RandomState(0).uniform(0, 255, shape)
    blob = Blob.FromString(datum.mean_blob(mean))
    assert (blob.num, blob.channels, blob.height, blob.width) == (1, *shape)
    assert np.array_equal(np.float32(blob.data), mean.astype(np.float32).ravel())
