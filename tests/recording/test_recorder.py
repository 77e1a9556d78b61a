import weakref

import numpy as np
import torch

from hf_coreset.recording.recorder import Recorder


def test_recorder_keeps_no_reference_to_batch_tensors():
    """Small tensors that outlive the large logits fragment the heap."""
    recorder = Recorder(5000, ("margin",))
    values = torch.arange(5000.0)
    for row_indices in torch.arange(5000).split(700):
        margin = values[row_indices]
        weak_reference = weakref.ref(margin)
        recorder.add_batch(row_indices, row_indices % 3, {"margin": margin})
        del margin
        assert weak_reference() is None
    np.testing.assert_array_equal(recorder.take_records()["margin"], values)
