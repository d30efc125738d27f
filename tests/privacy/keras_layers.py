"""Keras's layers with their options, each as a small model's middle, for the tests of DP-SGD."""

import numpy as np

RANDOM = np.random.default_rng(0)
ROWS = 5


def normal(*shape):
    return RANDOM.normal(size=(ROWS, *shape)).astype("float32")


FLAT, STEPS, IMAGES, VOLUMES = normal(4), normal(6, 4), normal(6, 6, 3), normal(4, 4, 4, 2)
CLIPS, PIXELS = normal(2, 3, 3, 3, 2), RANDOM.uniform(0, 255, (ROWS, 8, 8, 3)).astype("float32")
TOKENS = RANDOM.integers(1, 9, (ROWS, 6)) * (np.arange(6) <= np.arange(1, ROWS + 1)[:, None])
PADDED = STEPS * (TOKENS > 0)[..., None]
WORDS = np.array([["a b"], ["b"], ["c a c"], ["d"], ["a a"]])


def shared(layer):
    return lambda x: layer(layer(x))


def paired(layers, layer, **options):
    """Call a layer that takes two tensors with an input and a learnt function of it."""
    return lambda x: layer([x, layers.Dense(x.shape[-1])(x)], **options)


def attending(layer, **options):
    return lambda x: layer(x, x, **options)


def cases(keras):
    """Return, by name, some rows of inputs and a function that gives the steps to apply to them."""
    k, ops = keras.layers, keras.ops
    penalties = {"kernel_regularizer": "l1", "bias_regularizer": "l2", "bias_initializer": "ones"}

    def embedded():
        return k.Embedding(9, 4, mask_zero=True)

    def tied_embedding():
        layer = k.ReversibleEmbedding(9, 2, logit_soft_cap=5.0)
        return lambda x: layer(layer(x), reverse=True)

    def scaled_if_negative(x):
        branches = [lambda x: x, lambda x: x * ops.mean(x[x > 0])]
        return ops.switch(ops.cast(x[0, 0, 0, 0] < 0, "int32"), branches, x)

    def adapted(layer, data):
        layer.adapt(data)
        return layer

    def each(*layers):
        return lambda x: k.Concatenate()([k.Flatten()(layer(x)) for layer in layers])

    def convolutions(rank):
        plain, depthwise, separable, transposed = (
            getattr(k, name.format(rank), None)
            for name in ("Conv{}D", "DepthwiseConv{}D", "SeparableConv{}D", "Conv{}DTranspose")
        )
        layers = [
            plain(2, 2, use_bias=False),
            plain(2, 3, strides=2, padding="same", **penalties),
            plain(2, 2, strides=3),
            plain(2, 2, dilation_rate=2, padding="same", activity_regularizer="l2"),
            plain(2, 2, data_format="channels_first"),
            transposed(2, 2, strides=2, padding="same"),
        ]
        if depthwise:
            layers += [depthwise(2, depth_multiplier=2), separable(2, 2, strides=2, padding="same")]
        return [each(*layers)]

    def poolings(rank):
        def named(name, *arguments, **options):
            return getattr(k, f"{name}{rank}D")(*arguments, **options)

        layers = [
            *(named(f"{kind}Pooling", 2) for kind in ("Max", "Average")),
            *(named(f"{kind}Pooling", 3, 2, "same") for kind in ("Max", "Average")),
            *(named(f"Global{kind}Pooling", keepdims=True) for kind in ("Max", "Average")),
            *(named(f"Adaptive{kind}Pooling", 2) for kind in ("Max", "Average")),
            *(named(kind, 1) for kind in ("Cropping", "ZeroPadding")),
            named("UpSampling", 2),
        ]
        return [k.Dense(2), each(*layers)]

    return {
        "dense": (
            FLAT,
            lambda: [
                k.Dense(4, "gelu", activity_regularizer="l1", **penalties),
                k.Dense(4, use_bias=False, lora_rank=2),
                k.Dense(4, trainable=False),
                k.TernaryDense(4),
                shared(k.Dense(4, "tanh", kernel_regularizer="orthogonal_regularizer")),
                k.ActivityRegularization(0.1, 0.2),
            ],
        ),
        "dense over steps": (
            STEPS,
            lambda: [
                k.Dense(3),
                k.EinsumDense("abc,cde->abde", (6, 2, 2), bias_axes="de"),
                k.TimeDistributed(k.Dense(2)),
            ],
        ),
        "activations": (
            FLAT,
            lambda: [
                k.Dense(4),
                each(
                    *(k.ReLU(1.0, 0.1, 0.2), k.LeakyReLU(), k.ELU(), k.Softmax()),
                    *(k.PReLU("ones"), k.Activation("mish"), k.Identity()),
                    k.Lambda(ops.square),
                ),
            ],
        ),
        "normalisations": (
            IMAGES,
            lambda: [
                k.Dense(4),
                each(
                    *(k.LayerNormalization(), k.LayerNormalization((1, 2), center=False)),
                    *(k.GroupNormalization(2), k.GroupNormalization(-1, scale=False)),
                    *(k.RMSNormalization(), k.UnitNormalization()),
                    k.BatchNormalization(trainable=False),
                    *(k.Normalization(mean=1.0, variance=2.0), k.Rescaling(2, 1)),
                ),
            ],
        ),
        "shapes": (
            FLAT,
            lambda: [k.Dense(4), k.RepeatVector(3), k.Permute((2, 1)), k.Reshape((-1, 2))],
        ),
        "merging": (
            FLAT,
            lambda: [
                each(
                    *(paired(k, kind()) for kind in (k.Add, k.Subtract, k.Multiply, k.Average)),
                    *(paired(k, kind()) for kind in (k.Maximum, k.Minimum, k.Concatenate)),
                    paired(k, k.Dot(1, normalize=True)),
                )
            ],
        ),
        "convolutions in 1D": (STEPS, lambda: convolutions(1)),
        "convolutions in 2D": (IMAGES, lambda: convolutions(2)),
        "convolutions in 3D": (VOLUMES, lambda: convolutions(3)),
        "causal and grouped": (
            STEPS,
            lambda: [k.Conv1D(4, 2, padding="causal", dilation_rate=2), k.Conv1D(4, 2, groups=2)],
        ),
        "a kernel that is used twice, or of low rank": (
            IMAGES,
            lambda: [shared(k.Conv2D(3, 2)), k.Conv2D(2, 2, lora_rank=1)],
        ),
        "poolings in 1D": (STEPS, lambda: poolings(1)),
        "poolings in 2D": (IMAGES, lambda: poolings(2)),
        "poolings in 3D": (VOLUMES, lambda: poolings(3)),
        "resizing": (
            IMAGES,
            lambda: [
                k.Dense(3),
                each(
                    *(k.Resizing(4, 5), k.Resizing(8, 3, "nearest"), k.CenterCrop(3, 3)),
                    k.UpSampling2D(2, interpolation="bilinear"),
                ),
            ],
        ),
        "embeddings": (
            TOKENS,
            lambda: [each(k.Embedding(9, 2), k.Embedding(9, 2, lora_rank=1))],
        ),
        "a regularised embedding": (
            TOKENS,
            lambda: [k.Embedding(9, 2, embeddings_regularizer="l2")],
        ),
        "a tied embedding": (TOKENS, lambda: [tied_embedding()]),
        "a masked mean": (TOKENS, lambda: [embedded(), k.GlobalAveragePooling1D()]),
        "recurrent": (
            STEPS,
            lambda: [
                k.SimpleRNN(2, return_sequences=True, recurrent_regularizer="l2"),
                k.GRU(2, return_sequences=True, reset_after=False, go_backwards=True),
                k.LSTM(2, use_bias=False),
            ],
        ),
        "unrolled, stacked and both ways": (
            STEPS,
            lambda: [
                k.Bidirectional(k.GRU(2, return_sequences=True, unroll=True), "sum"),
                k.RNN(k.StackedRNNCells([k.LSTMCell(2), k.GRUCell(2), k.SimpleRNNCell(2)])),
            ],
        ),
        "recurrent with a mask": (TOKENS, lambda: [embedded(), k.Bidirectional(k.LSTM(2))]),
        "masking": (PADDED, lambda: [k.Masking(), k.GRU(2, unroll=True)]),
        "convolutional LSTM in 1D": (IMAGES, lambda: [k.ConvLSTM1D(2, 2)]),
        "convolutional LSTM in 2D": (VOLUMES, lambda: [k.ConvLSTM2D(2, 2, padding="same")]),
        "convolutional LSTM in 3D": (CLIPS, lambda: [k.ConvLSTM3D(1, 2)]),
        "attention": (
            STEPS,
            lambda: [
                each(
                    attending(k.MultiHeadAttention(2, 2, value_dim=3), use_causal_mask=True),
                    attending(k.MultiHeadAttention(1, 2, sliding_window=2, use_gate=True)),
                    attending(k.GroupQueryAttention(2, 4, 2)),
                    paired(k, k.Attention(use_scale=True, score_mode="concat")),
                    paired(k, k.AdditiveAttention(), use_causal_mask=True),
                )
            ],
        ),
        "attention with a mask": (
            TOKENS,
            lambda: [
                embedded(),
                attending(k.MultiHeadAttention(2, 2)),
                paired(k, k.Attention()),
                k.GlobalAveragePooling1D(),
            ],
        ),
        "encodings": (
            TOKENS,
            lambda: [
                each(
                    *(k.CategoryEncoding(9, mode) for mode in ("one_hot", "multi_hot", "count")),
                    k.IntegerLookup(vocabulary=[1, 2, 3], output_mode="count"),
                    k.Hashing(4, output_mode="multi_hot"),
                    lambda x: k.HashedCrossing(4, "one_hot")((x[:, :1], x[:, 1:2])),
                )
            ],
        ),
        "bins": (FLAT, lambda: [k.Discretization([-1.0, 0.0, 1.0]), k.Embedding(4, 2)]),
        "text": (
            WORDS,
            lambda: [
                each(
                    adapted(k.TextVectorization(output_mode="tf_idf"), WORDS),
                    k.StringLookup(vocabulary=["b", "d"], output_mode="one_hot"),
                )
            ],
        ),
        "text of any length": (
            WORDS,
            lambda: [
                k.TextVectorization(vocabulary=list("abc")),
                embedded(),
                k.GlobalAveragePooling1D(),
            ],
        ),
        "spectrograms": (
            normal(32, 1),
            lambda: [
                each(
                    k.STFTSpectrogram("magnitude", 8, 4, 8, trainable=True),
                    lambda x: k.MelSpectrogram(8, 4, num_mel_bins=2, power_to_db=False)(x[..., 0]),
                )
            ],
        ),
        "dropouts and noise": (
            STEPS,
            lambda: [
                k.Dense(4),
                *(k.Dropout(0.3), k.Dropout(0.3, (None, 1, None)), k.SpatialDropout1D(0.3)),
                *(k.AlphaDropout(0.3), k.GaussianDropout(0.3), k.GaussianNoise(0.3)),
                attending(k.MultiHeadAttention(1, 2, dropout=0.3)),
                k.LSTM(2, dropout=0.3, recurrent_dropout=0.3),
            ],
        ),
        "dropouts of channels": (
            VOLUMES,
            lambda: [k.SpatialDropout3D(0.3), k.Reshape((4, 4, 8)), k.SpatialDropout2D(0.3)],
        ),
        "random geometry": (
            PIXELS,
            lambda: [
                k.Pipeline([k.RandomFlip(), k.RandomRotation(0.2), k.RandomZoom(0.2)]),
                *(k.RandomTranslation(0.2, 0.2), k.RandomShear(0.2, 0.2), k.RandomCrop(6, 6)),
                *(k.RandomPerspective(), k.RandomElasticTransform(), k.RandomErasing()),
                k.Rescaling(1 / 255),
            ],
        ),
        "random colours": (
            PIXELS,
            lambda: [
                *(k.RandomBrightness(0.2), k.RandomContrast(0.2), k.RandomHue(0.2)),
                *(k.RandomSaturation(0.2), k.RandomSharpness(0.2), k.RandomGrayscale(0.5)),
                *(k.RandomInvert(0.5), k.RandomGaussianBlur(), k.RandomColorDegeneration(0.2)),
                *(k.RandomColorJitter(brightness_factor=0.2), k.AutoContrast()),
                k.Rescaling(1 / 255),
            ],
        ),
        "a branch that each row chooses": (
            IMAGES,
            lambda: [k.Lambda(scaled_if_negative, (6, 6, 3))],
        ),
        "local contrast": (
            PIXELS,
            lambda: [
                k.ContrastLimitedAdaptiveHistogramEqualization(tile_grid_size=(2, 2)),
                k.Rescaling(1 / 255),
            ],
        ),
        "steps in colour": (
            PIXELS,
            lambda: [
                each(k.Solarization(0.1, 0.5), k.RandomPosterization(4), k.Equalization()),
                k.Rescaling(1 / 255),
            ],
        ),
        "mixed precision": (
            IMAGES,
            lambda: [
                k.Conv2D(2, 2, dtype="mixed_float16"),
                k.Dense(2, dtype="mixed_bfloat16"),
            ],
        ),
        "other precisions": (
            FLAT,
            lambda: [k.Dense(2, dtype=each) for each in ("float64", "float16", "bfloat16")],
        ),
    }
