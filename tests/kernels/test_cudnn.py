"""cuDNN cannot compute without a real GPU, so it is stood in for by a statement of what it does."""

import pytest

from lm import UserError
from lm.config import Config
from lm.kernels.cudnn import Cudnn
from lm.kernels.plan import plan_for
from lm.kernels.scan import Scan
from lm.model.spec import model_spec
from lm.util.framework import tf
from tests.graphs import documented_cudnn


@pytest.mark.parametrize("purpose", ["score", "train"])
@pytest.mark.parametrize("model", [{}, {"recurrent_projection": 40}, {"cell": "gru"}], ids=str)
def test_only_a_sound_cudnn_is_taken(model, purpose, monkeypatch, capsys):
    config = Config(model=model)

    def kernel():
        return type(plan_for("/GPU:0", config, model_spec(config.model, 9), purpose).recurrence)

    with pytest.raises(UserError, match=r"does not run on /GPU:0.*--use_cudnn=false"):
        kernel()
    monkeypatch.setattr(tf.raw_ops, "CudnnRNNV3", documented_cudnn(swap_gates=True))
    assert kernel() is Scan and "cuDNN on /GPU:0 differs from" in capsys.readouterr().err
    monkeypatch.setattr(tf.raw_ops, "CudnnRNNV3", documented_cudnn())
    assert kernel() is Cudnn and not capsys.readouterr().err
