"""Small models of Hugging Face, Ultralytics, MONAI, diffusers and segmentation-models-pytorch, with their inputs.

Needs `pip install ultralytics monai einops diffusers segmentation-models-pytorch`.
"""

import importlib
import os
from functools import partial

import torch
from torch import nn

os.environ["YOLO_OFFLINE"] = "true"

# Each config takes those of these that it has.
SMALL = {
    **dict.fromkeys("hidden_size d_model n_embd dim embedding_size word_embed_proj_dim pooler_hidden_size".split(), 64),
    **dict.fromkeys("intermediate_size d_ff ffn_dim encoder_ffn_dim decoder_ffn_dim hidden_dim".split(), 128),
    **dict.fromkeys("num_hidden_layers num_layers num_decoder_layers encoder_layers decoder_layers".split(), 2),
    **dict.fromkeys("num_attention_heads num_heads encoder_attention_heads decoder_attention_heads".split(), 4),
    **dict.fromkeys("num_local_experts num_experts".split(), 4),
    **dict.fromkeys("moe_intermediate_size shared_expert_intermediate_size".split(), 32),
    **{"num_key_value_heads": 2, "head_dim": 16, "d_kv": 16, "num_experts_per_tok": 2, "rotary_dim": 8},
    **{"vocab_size": 100, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1},
    **{"max_position_embeddings": 32, "image_size": 32, "patch_size": 8},
}
STAGES = {"depths": [1, 1], "hidden_sizes": [32, 64], "num_stages": 2}
SWIN = {"depths": [2, 1], "num_heads": [2, 4], "embed_dim": 32, "patch_size": 4, "window_size": 2}
WAVE = {"conv_dim": [16] * 2, "conv_stride": [5, 2], "conv_kernel": [10, 3], "num_conv_pos_embedding_groups": 4}
SEGFORMER = STAGES | {"num_encoder_blocks": 2, "num_attention_heads": [2, 4], "decoder_hidden_size": 32}
OWN = {
    **dict.fromkeys(["convnext", "convnextv2", "resnet"], STAGES | {"patch_size": 4}),
    **dict.fromkeys(["swin", "swinv2"], SWIN),
    **dict.fromkeys(["wav2vec2", "hubert"], WAVE),
    "segformer": SEGFORMER,
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "whisper": {"num_mel_bins": 8, "max_source_positions": 10, "suppress_tokens": None, "begin_suppress_tokens": None},
    "deberta-v2": {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]},
    "modernbert": {"cls_token_id": 1, "sep_token_id": 2},
    "falcon": {"multi_query": False},
    "mpt": {"max_seq_len": 32},
    **{name: {"state_size": 4, "time_step_rank": 6} for name in ("mamba", "falcon_mamba")},
    "mamba2": {"state_size": 4, "num_heads": 8, "n_groups": 1, "chunk_size": 4},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "mamba_d_state": 4, "mamba_dt_rank": 6},
    "deepseek_v3": {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1}
    | {"kv_lora_rank": 24, "q_lora_rank": 24, "num_key_value_heads": 4, "head_dim": 64},
    "llama4_text": {"intermediate_size_mlp": 96},
    "switch_transformers": dict.fromkeys(["num_sparse_encoder_layers", "num_sparse_decoder_layers"], 1),
}
INPUTS = {
    "input_ids": lambda: torch.randint(3, 100, (2, 7)),
    "decoder_input_ids": lambda: torch.randint(3, 100, (2, 5)),
    "input_features": lambda: torch.randn(2, 8, 20),
    "input_values": lambda: torch.randn(2, 400),
    "pixel_values": lambda: torch.randn(2, 3, 32, 32),
}
HUGGING_FACE = {
    (
        "CausalLM",
        "input_ids",
    ): """bloom cohere falcon gemma gemma2 gemma3_text gpt2 gpt_neo gpt_neox gpt_oss gptj granite
        granitemoe llama mistral mixtral mpt olmo olmo2 olmoe opt phi phi3 qwen2 qwen2_moe qwen3 qwen3_moe smollm3
        stablelm starcoder2 deepseek_v3 falcon_mamba jamba llama4_text mamba mamba2""",
    ("SequenceClassification", "input_ids"): "albert bert deberta-v2 distilbert electra modernbert mpnet roberta",
    ("Seq2SeqLM", "input_ids", "decoder_input_ids"): "bart marian mt5 switch_transformers t5",
    ("SpeechSeq2Seq", "input_features", "decoder_input_ids"): "whisper",
    ("AudioClassification", "input_values"): "hubert wav2vec2",
    ("ImageClassification", "pixel_values"): "beit convnext convnextv2 dinov2 resnet swin swinv2 vit",
    ("SemanticSegmentation", "pixel_values"): "segformer",
}
YOLO = {
    "DetectionModel": "yolov5n yolov8n yolov9t yolov10n yolo11n yolo12n",
    "SegmentationModel": "yolov8n-seg yolo11n-seg",
    "PoseModel": "yolo11n-pose",
}
PLANE = {"spatial_dims": 2, "in_channels": 3, "out_channels": 2}
LEVELS = {"channels": (16, 32, 64), "strides": (2, 2)}
MONAI = {
    "AttentionUnet": PLANE | LEVELS,
    "BasicUNet": PLANE,
    "DynUNet": PLANE | {"kernel_size": [3] * 3, "strides": [1, 2, 2], "upsample_kernel_size": [2, 2]},
    "SegResNet": PLANE | {"init_filters": 32},
    "SwinUNETR": PLANE | {"feature_size": 24},
    "UNet": PLANE | LEVELS | {"num_res_units": 2},
    "UNETR": PLANE | {"img_size": 64, "hidden_size": 64, "mlp_dim": 128, "num_heads": 4},
}
SMP = "DeepLabV3Plus FPN Linknet MAnet PAN PSPNet Segformer Unet UnetPlusPlus UPerNet".split()
BLOCKS = {"block_out_channels": (32, 64), "layers_per_block": 1, "norm_num_groups": 8}
TRANSFORMER = {"num_attention_heads": 4, "attention_head_dim": 16, "num_layers": 2, "sample_size": 16}
DIFFUSERS = {
    "AutoencoderKL": BLOCKS
    | {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2},
    "DiTTransformer2DModel": TRANSFORMER | {"in_channels": 3, "num_embeds_ada_norm": 10},
    "UNet2DModel": BLOCKS
    | {"down_block_types": ["DownBlock2D", "AttnDownBlock2D"], "up_block_types": ["AttnUpBlock2D", "UpBlock2D"]},
    "UNet2DConditionModel": BLOCKS
    | {"in_channels": 3, "cross_attention_dim": 12, "attention_head_dim": 4}
    | {
        "down_block_types": ["CrossAttnDownBlock2D", "DownBlock2D"],
        "up_block_types": ["UpBlock2D", "CrossAttnUpBlock2D"],
    },
}


class ByKeyword(nn.Module):
    def __init__(self, net, keys):
        super().__init__()
        self.net, self.keys = net, keys

    def forward(self, *inputs):
        return self.net(**dict(zip(self.keys, inputs, strict=True)))


def _hugging_face(name, task, *keys):
    transformers = importlib.import_module("transformers")
    kind = transformers.CONFIG_MAPPING[name]
    known = kind().to_dict()
    options = {kind.attribute_map.get(key, key): value for key, value in (SMALL | OWN.get(name, {})).items()}
    config = kind(**{key: value for key, value in options.items() if key in known})
    # The default kernel for experts has no float64, which the oracle needs.
    net = getattr(transformers, f"AutoModelFor{task}").from_config(config, experts_implementation="eager")
    inputs = tuple(INPUTS[key]() for key in keys)
    return (net if len(keys) == 1 else ByKeyword(net, keys)), inputs


def _sam():
    transformers = importlib.import_module("transformers")
    sizes = {"hidden_size": 64, "mlp_dim": 128, "output_channels": 16, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.SamVisionConfig(image_size=32, patch_size=4, window_size=3, global_attn_indexes=[1], **sizes)
    return transformers.SamVisionModel(config), (INPUTS["pixel_values"](),)


def _rt_detr():
    transformers = importlib.import_module("transformers")
    stages = {"embedding_size": 16, "hidden_sizes": [16, 32, 48, 64], "depths": [1] * 4, "out_indices": [2, 3, 4]}
    sizes = dict.fromkeys(["d_model", "encoder_hidden_dim"], 32) | {"decoder_in_channels": [32] * 3}
    sizes |= dict.fromkeys(["encoder_ffn_dim", "decoder_ffn_dim"], 64) | {"decoder_layers": 2, "num_queries": 5}
    sizes |= {"num_denoising": 0}
    config = transformers.RTDetrConfig(backbone_config=transformers.RTDetrResNetConfig(**stages), **sizes)
    return DetectorOutputs(transformers.RTDetrForObjectDetection(config)), (torch.randn(2, 3, 64, 64),)


class DetectorOutputs(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, images):
        found = self.net(images)
        return found.logits, found.pred_boxes


def _yolo(kind, name):
    model = getattr(importlib.import_module("ultralytics.nn.tasks"), kind)(f"{name}.yaml", nc=3, verbose=False)
    return model, (torch.randn(2, 3, 64, 64),)


def _built(module, name, size, options):
    return getattr(importlib.import_module(module), name)(**options), (torch.randn(2, 3, size, size),)


def _diffusers(name):
    model, (images,) = _built("diffusers", name, 16, DIFFUSERS[name])
    third = {"UNet2DConditionModel": [torch.randn(2, 5, 12)], "DiTTransformer2DModel": [torch.tensor([1, 2])]}
    return model, (images,) if name == "AutoencoderKL" else (images, torch.tensor([5, 500]), *third.get(name, []))


LIBRARY_FAMILIES = {
    **{
        f"transformers/{name}": partial(_hugging_face, name, *task)
        for task, names in HUGGING_FACE.items()
        for name in names.split()
    },
    "transformers/sam": _sam,
    "transformers/rt_detr": _rt_detr,
    **{f"ultralytics/{name}": partial(_yolo, kind, name) for kind, names in YOLO.items() for name in names.split()},
    **{f"monai/{name}": partial(_built, "monai.networks.nets", name, 64, options) for name, options in MONAI.items()},
    **{f"diffusers/{name}": partial(_diffusers, name) for name in DIFFUSERS},
    **{
        f"smp/{name}": partial(
            _built,
            "segmentation_models_pytorch",
            name,
            128,
            {"encoder_name": "mit_b0" if name == "Segformer" else "resnet18", "encoder_weights": None, "classes": 2},
        )
        for name in SMP
    },
}
