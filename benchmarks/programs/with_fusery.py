"""What NumPy has no words for."""

from benchmarks.programs.with_numpy import cross_entropy
from fusery.nn import functional as F


def depthwise_conv(x, w):
    return F.relu(F.conv(x, w, padding=1, groups=len(w)))


def lenet_loss(parameters, x, labels):
    w1, b1, w2, b2, w3, b3, w4, b4, w5, b5 = parameters
    x = F.max_pool(F.relu(F.conv(x, w1, b1, padding=2)), 2)
    x = F.max_pool(F.relu(F.conv(x, w2, b2)), 2)
    x = F.relu(F.linear(x.reshape(len(x), -1), w3, b3))
    x = F.relu(F.linear(x, w4, b4))
    return cross_entropy(F.linear(x, w5, b5), labels)
