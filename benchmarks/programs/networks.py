"""The models as PyTorch modules, whose first output is the result."""

import torch
import transformers


def minilm():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    return transformers.BertModel.from_pretrained(name, add_pooling_layer=False)


def resnet50():
    return transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50")


def distilgpt2():
    return transformers.GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2", use_cache=False)


def whisper_encoder():
    return transformers.WhisperModel.from_pretrained("openai/whisper-tiny").encoder


def resnet18():
    config = transformers.ResNetConfig(
        layer_type="basic", depths=[2, 2, 2, 2], hidden_sizes=[64, 128, 256, 512], num_labels=1000
    )
    return _untrained(transformers.ResNetForImageClassification, config)


def mobilenet_v2():
    config = transformers.MobileNetV2Config(tf_padding=False, num_labels=1000)
    return _untrained(transformers.MobileNetV2ForImageClassification, config)


def vit_tiny():
    config = transformers.ViTConfig(
        hidden_size=192, num_attention_heads=3, intermediate_size=768, num_labels=1000
    )
    return _untrained(transformers.ViTForImageClassification, config)


def _untrained(network, config):
    """Seeded weights, scaled so that activations do not shrink to subnormals, which are slow."""
    torch.manual_seed(0)
    module = network(config)
    for layer in module.modules():
        if isinstance(layer, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(layer.weight, nonlinearity="linear")
    return module
