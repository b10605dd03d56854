"""An OpenSeq2Seq config with every key."""

EVERY_KEY = """
import tensorflow as tf
from open_seq2seq.data import WKTDataLayer
from open_seq2seq.decoders import FakeDecoder
from open_seq2seq.encoders import LMEncoder
from open_seq2seq.losses import BasicSampledSequenceLoss, BasicSequenceLoss
from open_seq2seq.models import LSTMLM
from open_seq2seq.optimizers.lr_policies import exp_decay, fixed_lr, poly_decay
from open_seq2seq.parts.rnns.weight_drop import WeightDropLayerNormBasicLSTMCell

base_model = LSTMLM
base_params = dict(
    logdir="old", load_model="", random_seed=3, use_horovod=False, num_gpus=2, gpu_ids=None,
    batch_size_per_gpu=2, eval_batch_size_per_gpu=16, iter_size=2, num_epochs=5, eval_steps=None,
    print_loss_steps=2, print_samples_steps=None, save_summaries_steps=5, save_checkpoint_steps=None,
    num_checkpoints=2, restore_best_checkpoint=True, summaries=["learning_rate"],
    processed_data_folder=None, dtype="mixed", loss_scaling="Backoff", max_grad_norm=1.0,
    loss_scaling_params=dict(scale_max=256, step_window=5),
    optimizer=tf.train.MomentumOptimizer, optimizer_params=dict(momentum=0.9),
    lr_policy=exp_decay, larc_params=dict(larc_eta=0.01),
    lr_policy_params=dict(learning_rate=0.5, decay_steps=10, decay_rate=0.5, use_staircase_decay=True),
    regularizer=tf.contrib.layers.l2_regularizer, regularizer_params=dict(scale=1e-4),
    freeze_variables_regex=".*cell_0/.*/gamma",
    encoder=LMEncoder, decoder=FakeDecoder, loss=BasicSampledSequenceLoss,
    loss_params=dict(offset_target_by_one=False, average_across_timestep=True, do_mask=False),
    encoder_params=dict(
        emb_size=8, encoder_layers=2, core_cell=WeightDropLayerNormBasicLSTMCell,
        core_cell_params=dict(num_units=12, forget_bias=1.0, layer_norm=True), weight_tied=True,
        fc_use_bias=True, num_sampled=20, use_cudnn_rnn=False,
        cudnn_rnn_type=tf.contrib.cudnn_rnn.CudnnLSTM, encoder_use_skip_connections=True,
        initializer=tf.random_uniform_initializer, initializer_params=dict(minval=-0.2, maxval=0.2),
        awd_initializer=False, sampling_prob=0.0, num_tokens_gen=4, encoder_emb_keep_prob=0.9,
        encoder_dp_input_keep_prob=0.8, encoder_dp_output_keep_prob=0.5,
        encoder_last_input_keep_prob=0.9, encoder_last_output_keep_prob=0.7, recurrent_keep_prob=0.6,
        input_weight_keep_prob=0.95, recurrent_weight_keep_prob=0.85,
    ),
)
shared = dict(bptt=20, repeat=True, map_parallel_calls=2, prefetch_buffer_size=2, pad_vocab_to_eight=False)
train_params = dict(data_layer=WKTDataLayer, data_layer_params=dict(
    shared, data_root="[YOUR DATA]", rand_start=True, shuffle=True, shuffle_buffer_size=9, small=True))
eval_params = dict(data_layer=WKTDataLayer, data_layer_params=dict(shared, shuffle=False, small=True))
infer_params = dict(data_layer=WKTDataLayer, data_layer_params=dict(shared, seed_tokens="w1 w2"))
"""
