"""Models of transformers, unedited and with seeded weights. Each comes with its named inputs."""

import torch
import transformers as hf

from benchmarks.torch_compile import Variant


def _tokens(variant: Variant, vocabulary: int, length: int = 128, batch: int = 1):
    return torch.randint(vocabulary, (variant.batch or batch, variant.size or length))


def bert(variant: Variant):
    """BERT-base, with the last eighth of the tokens masked."""
    model = hf.BertModel(hf.BertConfig(num_hidden_layers=variant.layers or 12))
    tokens = _tokens(variant, 30522)
    mask = torch.ones_like(tokens)
    mask[:, tokens.shape[1] * 7 // 8 :] = 0
    return model, {"input_ids": tokens, "attention_mask": mask}


def vit(variant: Variant):
    """ViT-B/16."""
    side, layers = variant.size or 224, variant.layers or 12
    config = hf.ViTConfig(image_size=side, num_hidden_layers=layers, num_labels=1000)
    images = torch.randn(variant.batch or 1, 3, side, side)
    return hf.ViTForImageClassification(config), {"pixel_values": images}


def resnet50(variant: Variant):
    depths = [variant.layers or depth for depth in (3, 4, 6, 3)]
    model = hf.ResNetForImageClassification(hf.ResNetConfig(depths=depths, num_labels=1000))
    side = variant.size or 224
    return model, {"pixel_values": torch.randn(variant.batch or 1, 3, side, side)}


def gpt2(variant: Variant):
    model = hf.GPT2LMHeadModel(hf.GPT2Config(n_layer=variant.layers or 12))
    return model, {"input_ids": _tokens(variant, 50257)}


def t5(variant: Variant):
    """T5-small, whose decoder is given a quarter as many tokens."""
    model = hf.T5ForConditionalGeneration(hf.T5Config(num_layers=variant.layers or 6))
    tokens = _tokens(variant, 32128)
    answer = tokens[:, : tokens.shape[1] // 4].clone()
    return model, {"input_ids": tokens, "decoder_input_ids": answer}


def whisper(variant: Variant):
    """Whisper-tiny, on thirty seconds of sound."""
    layers = variant.layers or 4
    config = hf.WhisperConfig(encoder_layers=layers, decoder_layers=layers)
    sound = torch.randn(variant.batch or 1, 80, 3000)
    inputs = {"input_features": sound, "decoder_input_ids": _tokens(variant, 50000, 32)}
    return hf.WhisperForConditionalGeneration(config), inputs


def train_transformer(variant: Variant):
    """A small GPT-2 under AdamW. It has no dropout, so that the losses can be compared."""
    config = hf.GPT2Config(vocab_size=2048, n_embd=256, n_head=4, n_layer=variant.layers or 4)
    config.update({"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0, "use_cache": False})
    model = hf.GPT2LMHeadModel(config)
    model.loss_type = "ForCausalLM"  # or it logs a warning, which breaks the graph
    tokens = [_tokens(variant, 2048, batch=8) for _ in range(4)]
    batches = [{"input_ids": each, "labels": each} for each in tokens]
    return model, batches, torch.optim.AdamW(model.parameters(), 3e-4)


def train_resnet18(variant: Variant):
    """Under SGD with momentum."""
    config = hf.ResNetConfig(layer_type="basic", hidden_sizes=[64, 128, 256, 512], num_labels=100)
    config.depths = [variant.layers or 2] * 4
    model = hf.ResNetForImageClassification(config)
    count, side = variant.batch or 16, variant.size or 128
    batches = [
        {"pixel_values": torch.randn(count, 3, side, side), "labels": torch.randint(100, [count])}
        for _ in range(4)
    ]
    return model, batches, torch.optim.SGD(model.parameters(), 3e-4, momentum=0.9)
