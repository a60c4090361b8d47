"""Gives a pretrained ResNet-18 a new head, and trains only that to read handwritten digits."""

import dpnp
from classify_photo import as_batch, features, pretrained
from PIL import Image
from train_cnn import digits

import dpprims as dp

STEPS, SIZE = 300, 64


def logits(head, x):
    return dp.fully_connected(x, head["weights"], head["bias"])


def loss(head, x, labels):
    return dp.softmax_loss(logits(head, x), labels)


def main():
    weights = pretrained()
    backbone = dp.compile(lambda x: features(weights, x), freeze=True)
    *images, labels, test_labels = digits()
    x, test_x = (backbone(as_batch([Image.fromarray(255 * image[0]) for image in part], SIZE)) for part in images)

    head = {"weights": dpnp.zeros((10, 512), dtype="float32"), "bias": dpnp.zeros(10, dtype="float32")}
    step, labels = dp.train_step(loss, head, dp.AdamW(0.01, weight_decay=0.01)), dpnp.asarray(labels)
    for _ in range(STEPS):
        step(x, labels)
    print(f"test accuracy {(dp.argmax(logits(head, test_x)).asnumpy() == test_labels).mean():.1%}")


if __name__ == "__main__":
    main()
