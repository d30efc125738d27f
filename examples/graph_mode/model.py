"""An estimator in TensorFlow's graph mode, for the smartwatch recordings."""

import numpy as np
import tensorflow.compat.v1 as tf


class Exercise:
    """The backend supplies the session, initialises the variables, and gets and sets them."""

    def __init__(self, sess):
        self.sess = sess
        self.windows = tf.placeholder(tf.float32, (None, 40, 6), name="windows")
        self.labels = tf.placeholder(tf.int64, (None,))
        filters = tf.get_variable("filters", (5, 6, 32))
        features = tf.reduce_mean(tf.nn.relu(tf.nn.conv1d(self.windows, filters, 1, "VALID")), 1)
        logits = features @ tf.get_variable("kernel", (32, 7)) + tf.Variable(
            tf.zeros(7), name="bias"
        )
        self.outputs = tf.nn.softmax(logits)
        self.loss = tf.losses.sparse_softmax_cross_entropy(self.labels, logits)
        self.step = tf.train.AdamOptimizer(0.01).minimize(self.loss)

    def train(self, data, valid_data=None, epochs=1, batch_size=32, seed=None):
        randomness = np.random.default_rng(seed)
        for _ in range(epochs):
            order, losses = randomness.permutation(len(data)), []
            for start in range(0, len(data), batch_size):
                rows = order[start : start + batch_size]
                feed = {self.windows: data.x[rows], self.labels: data.y[rows]}
                losses.append(self.sess.run([self.loss, self.step], feed)[0])
        return {"loss": np.mean(losses)}

    def evaluate(self, data):
        return {"accuracy": np.mean(self.predict(data.x).argmax(axis=1) == data.y)}

    def predict(self, windows):
        return self.sess.run(self.outputs, {self.windows: windows})
