"""Small Hugging Face models, with weights large enough that a wrong head or scale shows."""

import torch
import transformers
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import Whitespace

import prunekit as pk

TOKENS = torch.randint(3, 50, (4, 9), generator=torch.Generator().manual_seed(0))
SIZES = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "max_position_embeddings": 32}
DECODER = {"intermediate_size": 64, "num_key_value_heads": 2, "head_dim": 8}
FAMILIES = {
    **dict.fromkeys(["gemma2", "llama", "smollm3"], ("CausalLM", DECODER)),
    **dict.fromkeys(["phi3", "qwen2"], ("CausalLM", {"intermediate_size": 64, "num_key_value_heads": 2})),
    "mixtral": ("CausalLM", DECODER | {"num_local_experts": 2}),
    "gpt2": ("CausalLM", {}),
    "gpt_neox": ("CausalLM", {"intermediate_size": 64}),
    "bert": ("SequenceClassification", {"intermediate_size": 64}),
    "bart": (
        "Seq2SeqLM",
        {"decoder_layers": 2, "decoder_attention_heads": 4, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8},
    ),
}


def auto(family):
    return getattr(transformers, f"AutoModelFor{FAMILIES[family][0]}")


def build(family="llama", **fields):
    torch.manual_seed(0)
    model = auto(family).from_config(transformers.AutoConfig.for_model(family, **SIZES | FAMILIES[family][1] | fields))
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) * 0.1
    return model.eval()


def cut(model, share=0.6, **options):
    pruner = pk.Pruner(model, None, TOKENS, **{"keep": pk.Params(share), "score": "random", "rounds": 1} | options)
    while not pruner.done:
        pruner.prune()
    return model


@torch.no_grad()
def assert_same_logits(first, second, tolerance=1e-6):
    torch.testing.assert_close(
        first.eval()(TOKENS).logits, second.eval()(TOKENS).logits, atol=tolerance, rtol=tolerance
    )


def files_of(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def numeral_tokenizer(**options):
    """Its words are the numbers below 50."""
    words = Tokenizer(WordLevel({str(number): number for number in range(50)}, "0"))
    words.pre_tokenizer = Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="2", **options)
