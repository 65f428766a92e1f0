"""Models of scikit-learn, XGBoost and LightGBM, trained on made-up data and exported on first use.

Each comes with one row, and with 10,000.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.files import kept
from benchmarks.models import Example, folder

FEATURES, TRAINED_ON, MANY = 30, 20_000, 10_000


def table(classes: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows after TRAINED_ON are for calls."""
    from sklearn.datasets import make_classification

    x, y = make_classification(
        TRAINED_ON + MANY,
        FEATURES,
        n_informative=15,
        n_classes=classes,
        flip_y=0.05,
        random_state=0,
    )
    return x.astype("float32"), y


def _from_scikit_learn(model: Any, x: np.ndarray, y: np.ndarray) -> Any:
    from skl2onnx import to_onnx

    return to_onnx(model.fit(x, y), x[:1])


def logistic(x: np.ndarray, y: np.ndarray) -> Any:
    from sklearn.impute import SimpleImputer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    steps = SimpleImputer(), StandardScaler(), LogisticRegression()
    return _from_scikit_learn(make_pipeline(*steps), x, y)


def svm(x: np.ndarray, y: np.ndarray) -> Any:
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler
    from sklearn.svm import SVC

    pipeline = make_pipeline(StandardScaler(), SVC(probability=True, random_state=0))
    return _from_scikit_learn(pipeline, x[:2000], y[:2000])


def random_forest(x: np.ndarray, y: np.ndarray) -> Any:
    """100 trees, grown until their leaves are pure."""
    from sklearn.ensemble import RandomForestClassifier

    return _from_scikit_learn(RandomForestClassifier(random_state=0), x, y)


def xgboost(x: np.ndarray, y: np.ndarray) -> Any:
    """500 trees of depth 6."""
    from onnxmltools import convert_xgboost
    from onnxmltools.convert.common.data_types import FloatTensorType
    from xgboost import XGBClassifier

    model = XGBClassifier(n_estimators=500, learning_rate=0.05).fit(x, y)
    return convert_xgboost(model, initial_types=[("X", FloatTensorType([None, FEATURES]))])


def lightgbm(x: np.ndarray, y: np.ndarray) -> Any:
    """100 trees of 31 leaves for each class."""
    from lightgbm import LGBMClassifier
    from onnxmltools import convert_lightgbm
    from onnxmltools.convert.common.data_types import FloatTensorType

    model = LGBMClassifier(verbose=-1).fit(x, y)
    return convert_lightgbm(model, initial_types=[("X", FloatTensorType([None, FEATURES]))])


def example(train: Callable[..., Any], classes: int, rows: int) -> Example:
    x, y = table(classes)

    def write(path: Path) -> None:
        path.write_bytes(train(x[:TRAINED_ON], y[:TRAINED_ON]).SerializeToString())

    path = kept(folder() / f"{train.__name__}-{classes}.onnx", write)
    return Example(path, {"X": x[TRAINED_ON:][:rows]})


_CLASSES = {logistic: 3, svm: 3, random_forest: 2, xgboost: 2, lightgbm: 5}
MODELS = {
    f"{train.__name__}_{rows}": partial(example, train, classes, rows)
    for train, classes in _CLASSES.items()
    for rows in (1, MANY)
}
