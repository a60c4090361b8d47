"""Trains a small convolutional network on scikit-learn's handwritten digits, and plots its curves."""

import sys

import dpnp
import numpy as np
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import trange

import dpprims as dp

EPOCHS, BATCH = 10, 64
random = np.random.default_rng(0)


def weights(*shape):
    return dpnp.asarray(random.normal(0, np.prod(shape[1:]) ** -0.5, shape), dtype="float32")


def layer(inputs, outputs):
    starts = {"gamma": 1, "beta": 0, "mean": 0, "var": 1}
    return {"filters": weights(outputs, inputs, 3, 3)} | {
        k: dpnp.full(outputs, v, dtype="float32") for k, v in starts.items()
    }


def predict(params, x, training=False):
    for p in params["layers"]:
        x = dp.convolution(x, p["filters"], padding=1)
        if training:
            x = dp.batch_norm_train(x, p["gamma"], p["beta"], running_mean=p["mean"], running_var=p["var"]).y
        else:
            x = dp.batch_norm(x, p["mean"], p["var"], p["gamma"], p["beta"])
        x = dp.pooling(dp.activation(x, "relu"), "max", 2)
    return dp.fully_connected(dp.dropout(x, 0.2, seed=0) if training else x, params["head"])


def loss(params, x, labels):
    return dp.softmax_loss(predict(params, x, training=True), labels)


@dp.compile
def accuracy(params, x, labels):
    return (dp.argmax(predict(params, x)) == labels).astype("float32").mean()


def digits():
    """Training images, test images, training labels and test labels."""
    data = load_digits()
    return train_test_split(np.float32(data.images[:, None] / 16), data.target, test_size=0.25, random_state=0)


def main(plot="curves.png"):
    x, test_x, labels, test_labels = map(dpnp.asarray, digits())
    params = {"layers": [layer(1, 16), layer(16, 32)], "head": weights(10, 32, 2, 2)}
    step = dp.train_step(loss, params, dp.AdamW(0.01, weight_decay=0.01))
    losses, accuracies = [], []
    for _ in trange(EPOCHS, disable=None):
        batches = np.array_split(random.permutation(len(x)), range(BATCH, len(x), BATCH))
        losses.append(np.mean([float(step(x[rows], labels[rows])) for rows in map(dpnp.asarray, batches)]))
        accuracies.append(float(accuracy(params, test_x, test_labels)))

    figure = Figure((8, 3), layout="constrained")
    for axes, curve, name in zip(
        figure.subplots(1, 2), (losses, accuracies), ("training loss", "test accuracy"), strict=True
    ):
        axes.plot(range(1, EPOCHS + 1), curve)
        axes.set(xlabel="epoch", ylabel=name)
    figure.savefig(plot)
    print(f"test accuracy {accuracies[-1]:.1%}; the curves are in {plot}")
    return accuracies[-1]


if __name__ == "__main__":
    main(*sys.argv[1:])
