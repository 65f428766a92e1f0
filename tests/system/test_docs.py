"""The manual's examples and commands run, and its links lead somewhere."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
LONG = {"classical", "explain", "gpus", "numpy", "pytorch", "quantizing", "sizes", "training"}

# A small stand-in for the manual's model.onnx, which is MiniLM.
ENCODER = """
<ir_version: 10, opset_import: ["": 18]>
encoder (
    int64[batch_size, sequence_length] input_ids,
    int64[batch_size, sequence_length] attention_mask,
    int64[batch_size, sequence_length] token_type_ids
) => (float[batch_size, sequence_length, 64] last_hidden_state) {
    kept = Mul(input_ids, attention_mask)
    ids = Add(kept, token_type_ids)
    embedded = Gather(embeddings, ids)
    last_hidden_state = MatMul(embedded, "encoder.layer.5.weight")
}"""


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def commands(page):
    return [block for block in blocks(page, "sh") if block.startswith("fusery ")]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def run(command, folder, **settings):
    environment = os.environ | settings
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def write_model_and_inputs(folder):
    model = onnx.parser.parse_model(ENCODER)
    for name in ("embeddings", "encoder.layer.5.weight"):
        weight = np.random.default_rng(0).standard_normal((64, 64), np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
    onnx.save(model, folder / "model.onnx")
    inputs = {port.name: np.ones((1, 8), np.int64) for port in model.graph.input}
    np.savez(folder / "inputs.npz", **inputs)
    for name, array in inputs.items():
        np.save(folder / name, array)


def case(page):
    return pytest.param(page, id=page.name, marks=[pytest.mark.slow] * (page.stem in LONG))


@pytest.mark.parametrize("page", [case(page) for page in PAGES if blocks(page, "python")])
def test_examples_run(page, tmp_path):
    script = tmp_path / "example.py"
    script.write_text("\n".join(blocks(page, "python")))
    run([sys.executable, script], tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)], ids=lambda x: x.name)
def test_commands_run(page, tmp_path):
    write_model_and_inputs(tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    if ".mlir" in "".join(commands(page)):  # which the page's Python writes
        test_examples_run(page, tmp_path)
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    cc = 'command -v cc || cc() { python -m ziglang cc "$@"; }'
    run(["bash", "-euc", "\n".join([cc, *commands(page)])], tmp_path, PATH=path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []
