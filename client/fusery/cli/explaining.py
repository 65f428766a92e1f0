"""`fusery explain`."""

import json
from argparse import ArgumentParser, Namespace
from pathlib import Path

from fusery.cli.command import Command, client_of, progress
from fusery.cli.compiling import add_model_options, build_settings, read_model
from fusery.errors import ArgumentError
from fusery.explain import Explanation
from fusery.files import replacing

_SHORTEST_HASH = 6  # fewer digits than this are a kernel's number


def _options(parser: ArgumentParser) -> None:
    add_model_options(parser)
    parser.add_argument(
        "--stage",
        help="print the program after this stage, such as graph, fuse, memory, linalg or "
        "assembly, or after `all` (default: a summary, which lists the stages)",
    )
    parser.add_argument(
        "--diff", action="store_true", help="print what the stage changed, or what each one did"
    )
    parser.add_argument("--since", metavar="STAGE", help="diff against this earlier stage")
    parser.add_argument(
        "--kernel", type=_kernel, help="only this kernel: its number, or the start of its hash"
    )
    parser.add_argument("--svg", type=Path, metavar="FILE", help="draw the kernels")
    parser.add_argument("--dot", type=Path, metavar="FILE", help="draw the graph, for Graphviz")


def _kernel(text: str) -> int | str:
    return int(text) if text.isdecimal() and len(text) < _SHORTEST_HASH else text


def _explain(arguments: Namespace) -> None:
    if arguments.since and arguments.stage in (None, "all"):
        raise ArgumentError("--since needs one stage to compare", hint="name it with --stage")
    if Path(arguments.model).suffix.lower() == ".fsy":
        hint = "explain the ONNX or JSON file that it was built from"
        raise ArgumentError("a .fsy file holds code, not a graph", hint=hint, where=arguments.model)
    with progress() as show:
        show(f"reading {arguments.model}")
        model = read_model(arguments)
        show("explaining")
        result = client_of(arguments).explain(model, **build_settings(arguments))
        found = [result] if isinstance(result, Explanation) else list(result)
        _draw(found, arguments)
        if arguments.json:
            data = [_data(each, arguments) for each in found]
            text = json.dumps(data if len(data) > 1 else data[0], indent=2)
        else:
            text = "\n\n".join(_text(each, arguments) for each in found)
    print(text)


def _draw(found: list[Explanation], arguments: Namespace) -> None:
    for path, draw in ((arguments.svg, Explanation.to_svg), (arguments.dot, Explanation.to_dot)):
        if path and len(found) > 1:
            raise ArgumentError("a picture is of one graph", hint="give one target and one shape")
        if path:
            with replacing(path) as file:
                file.write(draw(found[0]).encode())


def _wants_a_stage(arguments: Namespace) -> bool:
    return bool(arguments.stage or arguments.diff)


def _data(explanation: Explanation, arguments: Namespace) -> dict[str, object]:
    if not _wants_a_stage(arguments):
        return explanation.to_data(arguments.kernel)
    return explanation.to_data(listings=False) | {"text": _text(explanation, arguments)}


def _text(explanation: Explanation, arguments: Namespace) -> str:
    if arguments.diff or arguments.since:
        return explanation.diff(arguments.stage or "all", arguments.kernel, arguments.since)
    if arguments.stage or arguments.kernel is not None:
        return explanation.text(arguments.stage or "fuse", arguments.kernel)
    return str(explanation)


EXPLAIN = Command(
    _options,
    _explain,
    example="fusery explain model.onnx --dim batch_size=1 --stage assembly --kernel 3",
)
