"""Replace the models of real diffusers pipelines, and compare the images with those of the original pipelines."""

import pytest
import torch
import transformers
from support import compute_relative_error, create_seeded

import actforge

pytestmark = pytest.mark.slow
CPU = {"backend": "onnxruntime-cpu", "max_samples": 16}


@pytest.fixture(scope="module")
def models():
    import diffusion_models  # Importing diffusers takes seconds, which the quick suite would pay too.

    return diffusion_models


def replace_recorded(pipeline, name, method, run, **options):
    """Record `run`, deploy, and replace the pipeline's component `name`. Return the manifest."""
    module = getattr(pipeline, name)
    with actforge.record_inputs(getattr(module, method)) as recording:
        run()
    result = actforge.deploy(module, data=recording, **options)
    setattr(pipeline, name, actforge.load_module(result, like=module))
    return result.bundle.manifest


@pytest.mark.parametrize(
    ("backend", "precision", "max_error"),
    [
        ("tensorrt", "fp16", 0.01),
        ("tensorrt", "int8", 0.1),
        ("onnxruntime-cpu", "fp32", 1e-4),
        ("onnxruntime-cpu", "int8", 0.1),
    ],
)
def test_stable_diffusion_runs_with_its_three_models_replaced(models, backend, precision, max_error):
    pipeline = models.create_stable_diffusion()
    expected = models.generate_images(pipeline, "a green castle", seed=99, step_count=6)
    with (
        actforge.record_inputs(pipeline.text_encoder) as text_encoder,
        actforge.record_inputs(pipeline.unet) as unet,
        actforge.record_inputs(pipeline.vae.decode) as vae,
    ):
        for seed, prompt in enumerate(models.PROMPTS):
            models.generate_images(pipeline, prompt, seed, step_count=5)
    manifests = {}
    for name, recording in {"text_encoder": text_encoder, "unet": unet, "vae": vae}.items():
        original = getattr(pipeline, name)
        result = actforge.deploy(
            original,
            data=recording,
            backend=backend,
            precision=precision,
            max_samples=32,
            loop=lambda: models.generate_images(pipeline, "a dog", seed=50, step_count=5),
        )
        manifests[name] = result.bundle.manifest
        assert result.passed and (precision == "fp32" or manifests[name].low_precision_fraction > 0.5)
        setattr(pipeline, name, actforge.load_module(result, like=original))
        for parameter in original.parameters():
            parameter.data.zero_()
    assert "geglu" in {activation.name for activation in manifests["unet"].activations}
    actual = models.generate_images(pipeline.to("cpu"), "a green castle", seed=99, step_count=6)
    assert 0 < compute_relative_error(actual, expected) < max_error


def test_one_prompt_calibrates_the_unet_for_another(models):
    pipeline = models.create_stable_diffusion()
    expected = models.generate_images(pipeline, "an old castle", seed=1, step_count=20)
    replace_recorded(pipeline, "unet", "forward", lambda: pipeline("a red boat"), precision="int8", max_samples=32)
    assert compute_relative_error(models.generate_images(pipeline, "an old castle", 1, 20), expected) < 0.1
    output = pipeline.unet(torch.randn(2, 4, 8, 8), 10, torch.randn(2, models.TOKEN_COUNT, models.WIDTH) / 2)
    assert type(output).__name__ == "UNet2DConditionOutput" and output[0] is output.sample


def test_half_precision_sdxl_gets_its_nested_conditions_and_hidden_states(models):
    pipeline = models.create_stable_diffusion_xl().to(torch.float16)

    def generate(prompt="a red boat", step_count=3):
        return models.generate_images(pipeline, prompt, step_count=step_count)

    expected = generate("a cat", 4)
    assert "added_cond_kwargs_time_ids" in [
        x.name for x in replace_recorded(pipeline, "unet", "forward", generate, **CPU).inputs
    ]
    replace_recorded(pipeline, "text_encoder_2", "forward", generate, **CPU)
    assert compute_relative_error(generate("a cat", 4), expected) < 0.01
    assert pipeline.to(torch.float32).unet.dtype == torch.float32


def test_dit_runs_with_other_classes_and_timesteps(models):
    pipeline = models.create_dit_pipeline()
    expected = models.generate_images(pipeline, [7], seed=1, step_count=7)
    replace_recorded(pipeline, "transformer", "forward", lambda: models.generate_images(pipeline, [1]), **CPU)
    assert 0 < compute_relative_error(models.generate_images(pipeline, [7], 1, 7), expected) < 1e-4


def test_both_methods_of_a_vae_are_replaced(models):
    pipeline, image = models.create_stable_diffusion(), torch.rand(2, 3, 16, 16)

    @torch.no_grad()
    def reconstruct():
        return pipeline.vae.decode(pipeline.vae.encode(image).latent_dist.sample(torch.manual_seed(0))).sample

    expected, original = reconstruct(), pipeline.vae
    manifest = replace_recorded(pipeline, "vae", "encode", reconstruct, **CPU)
    replace_recorded(pipeline, "vae", "decode", reconstruct, **CPU)
    for parameter in original.parameters():
        parameter.data.zero_()
    assert [spec.name for spec in manifest.outputs] == ["latent_dist_parameters"]
    assert compute_relative_error(reconstruct().numpy(), expected) < 1e-4


def test_text_tower_is_replaced_at_each_recorded_length(models):
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.CLIPConfig(text_config=models.create_text_config().to_dict(), vision_config=vision)
    model, tokenizer = create_seeded(lambda: transformers.CLIPModel(config)), models.create_tokenizer()

    @torch.no_grad()
    def embed(model, texts):
        return model.get_text_features(**tokenizer(texts, padding=True, return_tensors="pt")).pooler_output

    with actforge.record_inputs(model.get_text_features) as recording:
        embed(model, ["ab"]), embed(model, models.PROMPTS[:4])
    replacement = actforge.load_module(actforge.deploy(model.get_text_features, data=recording, **CPU), like=model)
    torch.testing.assert_close(
        embed(replacement, ["a cat", "dogs"]), embed(model, ["a cat", "dogs"]), atol=1e-4, rtol=0
    )
