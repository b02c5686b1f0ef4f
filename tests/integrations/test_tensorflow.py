"""Datasets to and from TensorFlow's, and TFRecords that each reads as the other wrote them."""

import sys
from pathlib import Path

from tests.support.programs import missing, run_script

TENSORFLOW = Path(sys.prefix, "tensorflow")


def test_there_and_back(tmp_path):
    source = """
        import sys

        sys.path.append(sys.argv[1])
        import numpy as np
        import pytest
        import tensorflow as tf

        import obsray
        from obsray import data
        from obsray.data.exceptions import ReadError, SchemaError

        obsray.init(num_cpus=1)
        rows = [
            {"id": 2**62 + i, "name": "é" * i, "image": np.full((2, 3), i, np.uint8), "tags": [7] * i, "gap": i or None}
            for i in range(3)
        ]
        dataset = data.from_items(rows, override_num_blocks=1)
        batches = dataset.to_tf(["image", "tags"], "id", additional_columns="name", batch_size=2)
        for _ in range(2):
            (features, labels, names), last = batches
            assert labels.numpy().tolist() == [2**62, 2**62 + 1] and names.numpy()[1] == "é".encode()
            assert features["image"].shape == (2, 2, 3) and features["image"].dtype == tf.uint8
            assert features["tags"].to_list() == [[], [7]] and last[0]["tags"].to_list() == [[7, 7]]
        with pytest.raises(tf.errors.OpError, match="'gap' has nulls"):
            list(dataset.to_tf("gap", "id"))
        with pytest.raises(SchemaError, match="no column 'label'"):
            dataset.to_tf("id", "label")

        theirs = {"n": [1, 2], "text": ["a", "b"], "tags": tf.ragged.constant([[1], []])}
        back = data.from_tf(tf.data.Dataset.from_tensor_slices(theirs)).take_all()
        assert [(row["n"], row["text"], list(row["tags"])) for row in back] == [(1, b"a", [1]), (2, b"b", [])]
        (pair,) = data.from_tf(tf.data.Dataset.from_tensors((np.eye(2), 3))).take_all()
        assert (pair["item_0"] == np.eye(2)).all() and pair["item_1"] == 3

        folder = sys.argv[2]
        awkward = {"é/n": [-(2**63), 2**63 - 1], "x": [float("inf"), -0.0, 2.0**-149], "b": [b"", b"\\0\\xff"]}
        data.from_items([awkward]).write_tfrecords(f"{folder}/ours")
        (record,) = tf.data.TFRecordDataset(tf.io.gfile.glob(f"{folder}/ours/*.tfrecords"))
        kinds = zip(awkward, (tf.int64, tf.float32, tf.string))
        parsed = tf.io.parse_single_example(record, {name: tf.io.VarLenFeature(kind) for name, kind in kinds})
        assert repr({name: parsed[name].values.numpy().tolist() for name in awkward}) == repr(awkward)
        for name, compression in (("a.tfrecord", ""), ("a.tfrecord.gz", "GZIP")):
            with tf.io.TFRecordWriter(f"{folder}/{name}", compression) as writer:
                writer.write(record.numpy())
            (row,) = data.read_tfrecords(f"{folder}/{name}").take_all()
            assert repr({name: row[name] for name in awkward}) == repr(awkward)

        steps = tf.train.SequenceExample()
        steps.context.feature["id"].int64_list.value.append(1)
        steps.feature_lists.feature_list["steps"].feature.add().int64_list.value.append(2)
        with tf.io.TFRecordWriter(f"{folder}/steps.tfrecord") as writer:
            writer.write(steps.SerializeToString())
        with pytest.raises(ReadError, match="SequenceExample"):
            data.read_tfrecords(f"{folder}/steps.tfrecord").take_all()
    """
    if not TENSORFLOW.exists():
        missing("TensorFlow")
    run_script(source, tmp_path, TENSORFLOW, tmp_path, timeout=170)
