"""Trains fully connected -> batch norm -> scale -> PReLU -> fully connected on scikit-learn's handwritten digits."""

import dpnp
import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import tqdm

import dpprims as dp

EPOCHS, BATCH, HIDDEN, LEARNING_RATE = 30, 64, 256, 0.1
random = np.random.default_rng(0)


class Network:
    def __init__(self, inputs: int, classes: int) -> None:
        self.hidden = dpnp.asarray(random.normal(0, inputs**-0.5, (HIDDEN, inputs)), dtype="float32")
        self.output = dpnp.asarray(random.normal(0, HIDDEN**-0.5, (classes, HIDDEN)), dtype="float32")
        self.output_bias = dpnp.zeros(classes, dtype="float32")
        self.mean, self.var, self.gain, self.shift, self.slope = (
            dpnp.full(HIDDEN, value, dtype="float32") for value in (0, 1, 1, 0, 0.25)
        )

    def predict(self, x: dpnp.ndarray) -> dpnp.ndarray:
        prelu = dp.Activation("leaky_relu", self.slope)
        features = dp.fully_connected(x, self.hidden)
        active = dp.batch_norm(features, self.mean, self.var, self.gain, self.shift, activation=prelu)
        return dp.fully_connected(active, self.output, self.output_bias)

    def train(self, x: dpnp.ndarray, labels: dpnp.ndarray, optimizer: dp.SGD) -> dpnp.ndarray:
        features = dp.fully_connected(x, self.hidden)
        normal, mean, inv_std = dp.batch_norm_train(features, running_mean=self.mean, running_var=self.var)
        scaled = dp.scale(normal, self.gain, self.shift)
        active = dp.activation(scaled, "leaky_relu", self.slope)
        logits = dp.fully_connected(active, self.output, self.output_bias)

        # Each layer passes the gradient back before its own update, which changes the parameters in place.
        d_logits = dp.softmax_loss_grad(logits, labels)
        d_active = dp.fully_connected_grad_input(d_logits, self.output)
        dp.fully_connected_grad_weights(d_logits, active, self.output, self.output_bias, optimizer=optimizer)
        d_scaled = dp.activation_grad(d_active, scaled, "leaky_relu", self.slope)
        dp.activation_grad_params(d_active, scaled, "leaky_relu", self.slope, optimizer=optimizer)
        d_normal = dp.scale_grad_input(d_scaled, self.gain)
        dp.scale_grad_weights(d_scaled, normal, self.gain, self.shift, optimizer=optimizer)
        d_features, _, _ = dp.batch_norm_grad(d_normal, features, mean, inv_std)
        dp.fully_connected_grad_weights(d_features, x, self.hidden, optimizer=optimizer)
        return dp.softmax_loss(logits, labels)


def main() -> float:
    images, digits = load_digits(return_X_y=True)
    images = (images / 16).astype("float32")
    images, test_images, digits, test_digits = train_test_split(images, digits, stratify=digits, random_state=0)
    network, optimizer = Network(images.shape[1], 10), dp.SGD(LEARNING_RATE, momentum=0.9, weight_decay=5e-4)

    with tqdm(range(EPOCHS), desc="training", unit="epoch") as progress:
        for epoch in progress:
            optimizer.lr = LEARNING_RATE * (1 - epoch / EPOCHS)
            order = random.permutation(len(images))
            x, labels = dpnp.asarray(images[order]), dpnp.asarray(digits[order])
            for start in range(0, len(x) - BATCH + 1, BATCH):
                loss = network.train(x[start : start + BATCH], labels[start : start + BATCH], optimizer)
            progress.set_postfix(loss=f"{float(loss):.4f}")

    guesses = network.predict(dpnp.asarray(test_images)).asnumpy().argmax(axis=1)
    accuracy = float(np.mean(guesses == test_digits))
    print(f"accuracy on {len(test_digits)} held-out images: {accuracy:.1%} ({x.sycl_device.name})")
    return accuracy


if __name__ == "__main__":
    main()
