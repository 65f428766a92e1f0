"""What JAX has words of its own for."""

import jax.numpy as jnp
from jax import lax, nn


def softmax(x):
    return nn.softmax(x)


def layer_norm(x, gain, bias):
    return nn.standardize(x, epsilon=1e-5) * gain + bias


def gelu(x):
    return nn.gelu(x)


def logsumexp(x):
    return nn.logsumexp(x, axis=-1)


def depthwise_conv(x, w):
    return nn.relu(lax.conv_general_dilated(x, w, (1, 1), "SAME", feature_group_count=len(w)))


def lenet_loss(parameters, x, labels):
    w1, b1, w2, b2, w3, b3, w4, b4, w5, b5 = parameters
    x = x.transpose(0, 2, 3, 1)  # channels last, as in Flax
    x = _conv_and_pool(x, w1, b1, "SAME")
    x = _conv_and_pool(x, w2, b2, "VALID")
    x = nn.relu(x.transpose(0, 3, 1, 2).reshape(len(x), -1) @ w3.T + b3)
    x = nn.relu(x @ w4.T + b4)
    return -nn.log_softmax(x @ w5.T + b5)[jnp.arange(len(x)), labels].mean()


def _conv_and_pool(x, w, b, padding):
    layouts = ("NHWC", "OIHW", "NHWC")
    x = nn.relu(lax.conv_general_dilated(x, w, (1, 1), padding, dimension_numbers=layouts) + b)
    return lax.reduce_window(x, -jnp.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
