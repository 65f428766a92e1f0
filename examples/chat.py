"""Chat with a Llama-family model that is written in plain NumPy, and compiled once.

python examples/chat.py --quantize int4 --save smollm:int4 "Why is the sky blue?"
python examples/chat.py --load smollm:int4
"""

import argparse
import json
import math
import sys
from itertools import takewhile
from operator import eq
from pathlib import Path

import numpy as np

import fusery as fy
from fusery.errors import FuseryError
from fusery.formats import mapping, weights

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROOM = 2048  # tokens in a conversation


class Llama:
    def __init__(self, config, weights):
        self.weights = weights
        self.head_size = head_size(config)
        self.epsilon = config["rms_norm_eps"]
        self.frequencies = frequencies(config).astype(np.float32)
        self.head = "model.embed_tokens" if config.get("tie_word_embeddings") else "lm_head"

    def step(self, ids, at, cache):
        """Scores for the token after `ids`, which follow the `at` tokens that the cache holds."""
        return self.scores(self.states(ids, at, cache)[-1])

    def scores(self, x):
        return self.linear(self.norm(x, "model.norm"), self.head)

    def states(self, ids, at, cache):
        x = self.weights["model.embed_tokens.weight"][ids].astype(np.float32)
        for index, (keys, values) in enumerate(cache):
            layer = f"model.layers.{index}"
            y = self.norm(x, f"{layer}.input_layernorm")
            x = x + self.attention(y, f"{layer}.self_attn", at, keys, values)
            y = self.norm(x, f"{layer}.post_attention_layernorm")
            x = x + self.feed_forward(y, f"{layer}.mlp")
        return x

    def attention(self, x, name, at, keys, values):
        n, size = x.shape[0], self.head_size
        positions = at + np.arange(n)
        q, k, v = (
            self.linear(x, f"{name}.{each}_proj").reshape(n, -1, size).transpose(1, 0, 2)
            for each in "qkv"
        )
        keys[:, at : at + n] = self.rotated(k, positions)
        values[:, at : at + n] = v
        q = self.rotated(q, positions).reshape(len(keys), -1, n, size)  # groups that share keys
        scores = q @ keys[:, None, : at + n].swapaxes(-1, -2) / math.sqrt(size)
        scores = np.where(np.arange(at + n) <= positions[:, None], scores, -np.inf)
        mixed = softmax(scores) @ values[:, None, : at + n]
        return self.linear(mixed.transpose(2, 0, 1, 3).reshape(n, -1), f"{name}.o_proj")

    def feed_forward(self, x, name):
        gate, up = self.linear(x, f"{name}.gate_proj"), self.linear(x, f"{name}.up_proj")
        return self.linear(gate / (1 + np.exp(-gate)) * up, f"{name}.down_proj")

    def rotated(self, x, positions):
        angles = positions[:, None].astype(np.float32) * self.frequencies
        cos, sin, (a, b) = np.cos(angles), np.sin(angles), np.split(x, 2, axis=-1)
        return np.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)

    def norm(self, x, name):
        mean_square = np.mean(x * x, axis=-1, keepdims=True)
        return x / np.sqrt(mean_square + self.epsilon) * self.weights[f"{name}.weight"]

    def linear(self, x, name):
        y = x @ self.weights[f"{name}.weight"].T
        return y + self.weights[f"{name}.bias"] if f"{name}.bias" in self.weights else y


def softmax(x):
    powers = np.exp(x - x.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)


def head_size(config):
    return config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]


def frequencies(config):
    """How fast each pair of a head's numbers turns, in radians a token."""
    rope = config | (config.get("rope_scaling") or config.get("rope_parameters") or {})
    plain = rope.get("rope_theta", 10000) ** -np.arange(0, 1, 2 / head_size(config))
    match rope.get("rope_type", rope.get("type", "default")):
        case "default":
            return plain
        case "linear":
            return plain / rope["factor"]
        case "llama3":  # only the slow ones are slowed further
            turns = plain * rope["original_max_position_embeddings"] / (2 * np.pi)
            ends = rope["low_freq_factor"], rope["high_freq_factor"]
            return plain * np.interp(turns, ends, (1 / rope["factor"], 1))
        case other:
            sys.exit(f"Positions that are scaled by '{other}' are not supported.")


def new_cache(config):
    heads = config.get("num_key_value_heads") or config["num_attention_heads"]
    shape = (heads, ROOM, head_size(config))
    return [[np.zeros(shape, np.float32) for _ in "kv"] for _ in range(config["num_hidden_layers"])]


def graph_of(step, config, quantize=None):
    """One graph for a prompt of any length and for each later token. It updates the cache."""
    ids, at = fy.Spec((fy.Dim("n", ROOM),), "int64"), fy.Dim("at", ROOM - 1, min=0)
    graph = fy.trace(step, ids, at, new_cache(config), donate_argnums=2)
    return fy.quantize(graph, quantize) if quantize else graph


def generate(step, ids, cache, at=0, temperature=0.0, random=None):
    """The tokens that follow `ids`, until the cache is full."""
    random = np.random.default_rng(random)
    while at + len(ids) <= ROOM:
        scores, *_ = step(np.array(ids), at, cache)
        if temperature:  # the largest after adding Gumbel noise is a sample of the softmax
            scores = scores / temperature + random.gumbel(size=len(scores))
        at, ids = at + len(ids), [int(scores.argmax())]
        yield ids[0]


def fetch(model, name):
    """A file of a local folder or of the model hub, or None if the model has no such file."""
    if Path(model).is_dir():
        return Path(model, name) if Path(model, name).exists() else None
    import huggingface_hub as hub

    if isinstance(cached := hub.try_to_load_from_cache(model, name), str):
        return Path(cached)
    try:
        return Path(hub.hf_hub_download(model, name))
    except hub.errors.EntryNotFoundError:
        return None


def read(model, name):
    return (fetch(model, name) or sys.exit(f"{model} has no {name}.")).read_text("utf-8")


def read_config(model):
    config = json.loads(read(model, "config.json"))
    window = config.get("use_sliding_window", True) and config.get("sliding_window")
    is_llama = config["model_type"] in ("llama", "mistral", "qwen2")
    if not is_llama or config["hidden_act"] != "silu" or (window or ROOM) < ROOM:
        sys.exit(f"{model} is not built as Llama is.")
    return config


def read_weights(model, widen):
    """They stay in files, and take memory only while they are read."""
    files = [fetch(model, "model.safetensors")]
    if None in files:
        index = json.loads(read(model, "model.safetensors.index.json"))
        files = [fetch(model, name) for name in set(index["weight_map"].values())]
    stored = [each for file in files for each in weights.view(np.memmap(file, mode="r")).items()]
    return mapping.spill(stored, np.float32) if widen else dict(stored)


def read_template(model):
    """What makes a prompt of `messages`. A model that was not tuned to chat gets plain text."""
    from jinja2.sandbox import SandboxedEnvironment

    settings = json.loads(read(model, "tokenizer_config.json"))
    tokens = {k: v.get("content") if isinstance(v, dict) else v for k, v in settings.items()}
    source = settings.get("chat_template")
    if not source and fetch(model, "chat_template.jinja"):
        source = read(model, "chat_template.jinja")
    plain = "{{ bos_token if add_bos_token }}{{ messages | join('\n', 'content') }}"
    environment = SandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
    return environment.from_string(source or plain, tokens)


def chat(step, model, config, questions, temperature, seed):
    from tokenizers import Tokenizer, decoders

    tokenizer, template = Tokenizer.from_str(read(model, "tokenizer.json")), read_template(model)
    messages, seen, cache = [], [], new_cache(config)
    for question in filter(str.strip, questions):
        messages.append({"role": "user", "content": question.strip()})
        text = template.render(messages=messages, add_generation_prompt=True)
        ids = tokenizer.encode(text, add_special_tokens=False).ids
        if len(ids) > ROOM:
            sys.exit(f"There is room for {ROOM} tokens, and the conversation has {len(ids)}.")
        at = sum(takewhile(bool, map(eq, seen, ids[:-1])))  # as many are in the cache already
        answer, stream = [], decoders.DecodeStream(skip_special_tokens=True)
        for token in generate(step, ids[at:], cache, at, temperature, seed):
            seen = ids + answer
            if token in np.ravel(config["eos_token_id"]):
                break
            answer.append(token)
            print(stream.step(tokenizer, token) or "", end="", flush=True)
        print()
        messages.append({"role": "assistant", "content": tokenizer.decode(answer)})


def typed():
    while print("> ", end="", file=sys.stderr, flush=True) or (line := sys.stdin.readline()):
        yield line


def compiled(options, config):
    llama = Llama(config, read_weights(options.model, widen=not options.quantize))
    build = fy.Client().compile(graph_of(llama.step, config, options.quantize))
    if options.save:
        fy.Client().tag(options.save, build)
    return build.load()


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("questions", nargs="*", help="by default, they are read from the terminal")
    parser.add_argument("--model", default=MODEL, help="a name on the model hub, or a folder")
    parser.add_argument("--quantize", choices=["int8", "int4", "bfloat16", "float16"])
    parser.add_argument("--save", metavar="TAG", help="release the build with its weights")
    parser.add_argument("--load", metavar="TAG", help="run a release of the same --model")
    parser.add_argument("--temperature", type=float, default=0.4, help="0 takes the likeliest")
    parser.add_argument("--seed", type=int)
    options = parser.parse_args()
    if options.load and (options.quantize or options.save):
        parser.error("a release is built already: leave out --quantize and --save")
    config = read_config(options.model)
    step = fy.load(options.load) if options.load else compiled(options, config)
    questions = options.questions or typed()
    chat(step, options.model, config, questions, options.temperature, options.seed)


if __name__ == "__main__":
    try:
        main()
    except FuseryError as error:
        sys.exit(str(error))
