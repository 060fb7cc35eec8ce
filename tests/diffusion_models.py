"""Tiny diffusers models and pipelines with random weights."""

import string

import diffusers
import torch
import transformers
from support import create_seeded

WIDTH, TOKEN_COUNT = 32, 16
_ADJECTIVES = ("red", "blue", "old", "tiny", "green", "quick", "fuzzy", "pink")
PROMPTS = [f"{adjective} {noun}" for adjective in _ADJECTIVES for noun in ("boat", "cat", "house", "wave")]


def create_unet(**overrides):
    config = {
        "sample_size": 8,
        "block_out_channels": (WIDTH, WIDTH),
        "layers_per_block": 1,
        "down_block_types": ("DownBlock2D", "DownBlock2D"),
        "up_block_types": ("UpBlock2D", "UpBlock2D"),
        "cross_attention_dim": WIDTH,
        "attention_head_dim": 2,
        "norm_num_groups": 8,
    }
    return create_seeded(lambda: diffusers.UNet2DConditionModel(**config | overrides))


def create_vae():
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2}
    return create_seeded(lambda: diffusers.AutoencoderKL(block_out_channels=(16, 16), norm_num_groups=4, **blocks))


def create_text_config():
    sizes = {"hidden_size": WIDTH, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    tokens = {"vocab_size": 54, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
    return transformers.CLIPTextConfig(max_position_embeddings=TOKEN_COUNT, projection_dim=WIDTH, **sizes, **tokens)


def create_tokenizer():
    words = ["<|startoftext|>", "<|endoftext|>", *(x + end for end in ("", "</w>") for x in string.ascii_lowercase)]
    return transformers.CLIPTokenizer(
        {word: index for index, word in enumerate(words)}, [], model_max_length=TOKEN_COUNT
    )


def create_stable_diffusion():
    pipeline = diffusers.StableDiffusionPipeline(
        vae=create_vae(),
        text_encoder=create_seeded(lambda: transformers.CLIPTextModel(create_text_config())),
        tokenizer=create_tokenizer(),
        unet=create_unet(),
        scheduler=diffusers.DDIMScheduler(1000, 0.00085, 0.012, "scaled_linear", clip_sample=False, steps_offset=1),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def create_stable_diffusion_xl():
    conditions = {"addition_embed_type": "text_time", "addition_time_embed_dim": 8}
    unet = create_unet(projection_class_embeddings_input_dim=WIDTH + 48, cross_attention_dim=2 * WIDTH, **conditions)
    classes = transformers.CLIPTextModel, transformers.CLIPTextModelWithProjection
    text_encoders, scheduler = [cls(create_text_config()).eval() for cls in classes], diffusers.EulerDiscreteScheduler()
    pipeline = diffusers.StableDiffusionXLPipeline(
        create_vae(), *text_encoders, create_tokenizer(), create_tokenizer(), unet, scheduler, add_watermarker=False
    )
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def create_dit_pipeline():
    sizes = {"num_attention_heads": 2, "attention_head_dim": 16, "num_layers": 2, "sample_size": 8, "out_channels": 8}
    transformer = create_seeded(lambda: diffusers.DiTTransformer2DModel(**sizes))
    pipeline = diffusers.DiTPipeline(transformer, create_vae(), diffusers.DDIMScheduler())
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def generate_images(pipeline, prompt, seed=0, step_count=10):
    generator = torch.Generator().manual_seed(seed)
    return pipeline(prompt, num_inference_steps=step_count, generator=generator, output_type="np").images
