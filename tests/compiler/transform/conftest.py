import pytest

from fusery_compiler.transform import mlir_context


@pytest.fixture(scope="module", autouse=True)
def context():
    with mlir_context() as current:
        yield current
