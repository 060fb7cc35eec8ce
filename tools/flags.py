"""Flags shared between commands. Each group is a function that maps its flags to the API's keyword arguments."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from ..runtime.errors import InputError
from ..runtime.host.user_code import run_file
from . import messages, output

Keywords = dict[str, Any]


def _create_option(text: str, *names: str, metavar: str | None = None) -> Any:
    return typer.Option(*names, help=text, metavar=metavar, show_default=False)


def _parse_pairs(items: list[str] | None, flag: str) -> dict[str, str]:
    pairs = [item.rpartition("=") for item in items or ()]
    if any(not name for name, _, _ in pairs):
        raise InputError(f"{flag} takes NAME=VALUE.")
    return {name.strip(): value.strip() for name, _, value in pairs}


_SOURCE = typer.Argument(
    help="A catalog name, FILE.py:FUNCTION, timm:NAME, hf:REPO, FILE.pt2, FILE.onnx or a YOLO checkpoint.",
    show_default=False,
)
Source = Annotated[str | None, _SOURCE]
RequiredSource = Annotated[str, _SOURCE]
Bundles = Annotated[Path, typer.Argument(help="A bundle, or a directory of bundles.", show_default=False)]
Model = Annotated[str | None, _create_option("The PyTorch model, if the bundle's is not known by name.")]
Activations = Annotated[
    list[Path] | None, _create_option("A file that calls actforge.register. Repeatable.", metavar="FILE.py")
]
AllEntries = Annotated[bool, _create_option("Every catalog entry, in place of SOURCE.", "--all")]
Out = Annotated[Path | None, _create_option("Where bundles go. Default: bundles/<source>.", metavar="DIR")]
Metric = Annotated[
    str | None,
    _create_option("Your own error function, from (actual, expected) to a number.", metavar="FILE.py:FUNCTION"),
]


def resolve_sources(source: str | None, all_entries: bool) -> str | list[str]:
    if all_entries == (source is not None):
        raise InputError("Give either a SOURCE or --all.")
    from ..graphs.catalog import CATALOG

    return list(CATALOG) if source is None else source


def parse_model_flags(
    hidden: Annotated[int | None, _create_option("A catalog entry's input width. Default: 768.")] = None,
    intermediate: Annotated[
        int | None, _create_option("An FFN's inner width. Default: 8/3 of hidden if gated, else 4 times.")
    ] = None,
    param: Annotated[
        list[str] | None,
        _create_option(
            "A catalog entry's parameter (see `list`), or an argument of YOLO's predict. Repeatable.",
            metavar="NAME=VALUE",
        ),
    ] = None,
    task: Annotated[
        str | None,
        _create_option(
            "For hf: sources. Default: inferred. feature-extraction drops the head; text-embedding and "
            "image-embedding select a tower of CLIP or SigLIP."
        ),
    ] = None,
    tokenizer: Annotated[
        str | None,
        _create_option("A tokenizer.json, a directory or a Hub name. Default: the source's own.", metavar="TOKENIZER"),
    ] = None,
    trust_code: Annotated[bool, _create_option("Allow a source's own code and pickled files.", "--trust-code")] = False,
) -> Keywords:
    return {
        "hidden": hidden,
        "intermediate": intermediate,
        "params": _parse_pairs(param, "--param"),
        "task": task,
        "tokenizer": tokenizer,
        "trust_code": trust_code,
    }


def parse_shape_flags(
    min_shapes: Annotated[
        str | None, _create_option("Smallest shapes, as x:1x3x224x224. Default batch: 1.", metavar="SHAPES")
    ] = None,
    opt_shapes: Annotated[str | None, _create_option("Usual shapes. Default batch: 8.", metavar="SHAPES")] = None,
    max_shapes: Annotated[str | None, _create_option("Largest shapes. Default batch: 32.", metavar="SHAPES")] = None,
) -> Keywords:
    return locals()


def parse_rule_flags(
    shape_rule: Annotated[
        list[str] | None,
        _create_option("A condition on shapes, as 'x.shape[2] % 32 == 0'. Repeatable.", metavar="RULE"),
    ] = None,
) -> Keywords:
    return locals()


def parse_data_flags(
    preprocess: Annotated[
        str | None,
        _create_option(
            "A function from a PIL image, or a clip and its rate, to one input.", metavar="FILE.py:FUNCTION"
        ),
    ] = None,
    max_samples: Annotated[
        int | None, _create_option("Samples to use in each step. Default: by the model's size.")
    ] = None,
    label_column: Annotated[str | None, _create_option("The field of the data that holds each sample's class.")] = None,
    text_column: Annotated[
        str | None, _create_option("The field of the data that holds the text, or a pair's two.")
    ] = None,
) -> Keywords:
    return locals()


def parse_precision_flags(
    precision: Annotated[
        str | None,
        _create_option("Any of fp32,fp16,bf16,int8,fp8,int4,auto; a bundle for each. Default: fp16, or fp32 on a CPU."),
    ] = None,
    backend: Annotated[
        str | None,
        _create_option(
            "What the graph is written for, validated on and timed on. Default: tensorrt.",
            metavar="tensorrt|onnxruntime-cpu|onnxruntime-cuda",
        ),
    ] = None,
    lowering: Annotated[
        str | None,
        _create_option("Activations as ONNX operators (the default), or as plugins.", metavar="subgraph|plugin"),
    ] = None,
    outputs: Annotated[
        str | None, _create_option("The outputs to keep, in order. Default: all.", metavar="NAME,NAME")
    ] = None,
    io: Annotated[
        str | None, _create_option("The format of float inputs and outputs. Default: fp32.", metavar="fp32|fp16")
    ] = None,
    out: Out = None,
    replace: Annotated[
        bool, _create_option("Replace a bundle that passed, even by one that has not passed.", "--replace")
    ] = False,
    data: Annotated[
        Path | None, _create_option("Real samples: a directory of images or clips, or a file of text or arrays.")
    ] = None,
    eval_data: Annotated[
        Path | None, _create_option("Samples for the verdict only. Default: a quarter of --data.")
    ] = None,
    budget: Annotated[
        str | None,
        _create_option("Relative error allowed: a number, or one for each precision, as fp16=0.02,int8=0.2."),
    ] = None,
    error_budget: Annotated[str | None, _create_option("The same, where --budget is the limit of a --metric.")] = None,
    kl_budget: Annotated[
        float | None, _create_option("KL divergence allowed for class scores. Default: 0.025 at INT8.")
    ] = None,
    metric: Metric = None,
    meaning: Annotated[
        list[str] | None,
        _create_option(
            "What an output holds, such as classes, tokens, segments, detections or embedding. Repeatable.",
            metavar="NAME=KIND",
        ),
    ] = None,
    padding_mask: Annotated[
        str | None, _create_option("The input that is 0 at padding, which validation ignores.")
    ] = None,
    pin: Annotated[
        list[str] | None, _create_option("Fix modules' precision. Repeatable.", metavar="PATTERN=PRECISION")
    ] = None,
    replace_activation: Annotated[
        list[str] | None,
        _create_option("Replace an activation, and refit from --data. Repeatable.", metavar="OLD=NEW[@PATTERN]"),
    ] = None,
) -> Keywords:
    return locals() | {
        "pin": _parse_pairs(pin, "--pin"),
        "meaning": _parse_pairs(meaning, "--meaning"),
        "replace_activation": replace_activation or (),
    }


def parse_stateful_flags(
    generate: Annotated[
        bool, _create_option("Give a language model a key-value cache, to generate text.", "--generate")
    ] = False,
    context: Annotated[
        int | None,
        _create_option("With --generate: the tokens that a prompt and its answer may have. Default: up to 2048."),
    ] = None,
    feedback: Annotated[
        list[str] | None,
        _create_option("An output that is an input of the next step. Repeatable.", metavar="OUTPUT=INPUT"),
    ] = None,
) -> Keywords:
    return locals() | {"feedback": _parse_pairs(feedback, "--feedback")}


def parse_sampling_flags(
    max_new_tokens: Annotated[
        int | None, _create_option("The maximum number of new tokens. Default: the model's, or 256.")
    ] = None,
    chat: Annotated[bool, _create_option("Put the prompt into the model's chat template.", "--chat")] = False,
    temperature: Annotated[float | None, _create_option("Sample at this temperature. Default: no sampling.")] = None,
    top_k: Annotated[int | None, _create_option("Sample from this many of the likeliest tokens.")] = None,
    top_p: Annotated[
        float | None, _create_option("Sample from the likeliest tokens that add up to this probability.")
    ] = None,
    seed: Annotated[int | None, _create_option("Makes sampling give the same text each time.")] = None,
    stop: Annotated[list[str] | None, _create_option("End the text before this string. May be repeated.")] = None,
    presence_penalty: Annotated[
        float | None, _create_option("Subtract this from the logit of each token that was generated before.")
    ] = None,
    frequency_penalty: Annotated[
        float | None, _create_option("Subtract this from a token's logit for each time that it was generated.")
    ] = None,
    repetition_penalty: Annotated[
        float | None, _create_option("Transformers' penalty on repeated tokens; 1 is none. Default: the model's.")
    ] = None,
    num_beams: Annotated[
        int | None, _create_option("The beams to search with; 1 is greedy. Default: the model's.")
    ] = None,
    language: Annotated[
        str | None, _create_option("The target language of a translation, or Whisper's language, such as fr.")
    ] = None,
    source_language: Annotated[
        str | None, _create_option("The language of the text to translate. Default: the tokenizer's.")
    ] = None,
    forced_bos_token_id: Annotated[int | None, _create_option("Force this first token. Default: the model's.")] = None,
    decoder_start_token_id: Annotated[
        int | None, _create_option("Start the decoder from this token. Default: the model's.")
    ] = None,
    task: Annotated[
        str | None, _create_option("Whisper's task. Default: the model's.", metavar="transcribe|translate")
    ] = None,
) -> Keywords:
    return locals()


def parse_target_flags(
    builder: Annotated[
        str | None, _create_option("The builder to write for. Default: rtx.", metavar="tensorrt|rtx")
    ] = None,
    gpu: Annotated[
        str | None,
        _create_option("The GPU to choose precisions for, such as l4 or sm89. Default: rtx4090.", metavar="GPU"),
    ] = None,
) -> Keywords:
    return locals()


def parse_engine_flags(
    builder: Annotated[
        str | None, _create_option("Default: tensorrt beside a GPU, else rtx.", metavar="tensorrt|rtx")
    ] = None,
    gpu: Annotated[
        list[str] | None,
        _create_option("Target GPUs, such as l4, rtx4090 or sm89. Default: sm80 and later.", metavar="GPU"),
    ] = None,
    plugin_fallback: Annotated[
        bool, _create_option("Build plugins' subgraphs if the builder cannot hold their kernels.", "--plugin-fallback")
    ] = False,
) -> Keywords:
    return locals()


def parse_runner_flags(
    require: Annotated[
        str | None,
        _create_option(
            "What must run a TensorRT bundle: engine (the default on a GPU), onnxruntime-cuda or simulation.",
            metavar="RUNNER",
        ),
    ] = None,
) -> Keywords:
    return locals()


def parse_thread_flags(
    threads: Annotated[
        int | None, _create_option("Threads of the CPU backend. Default: one for each physical core.")
    ] = None,
) -> Keywords:
    return locals()


def register_activations(activations: Activations = None) -> Keywords:
    for file in activations or ():
        run_file(file)
    return {}


def _parse_output_flags(
    as_json: Annotated[bool, _create_option("Print the result as JSON.", "--json")] = False,
    verbose: Annotated[bool, _create_option("Print each step, and tracebacks.", "--verbose")] = False,
) -> Keywords:
    return locals()


def define_command(
    *groups: Callable[..., Keywords],
) -> Callable[[Callable[..., output.CommandOutput]], Callable[..., None]]:
    """Turn `function(flags..., **options)` into a command with the flags of `groups`, progress and exit codes."""

    def list_flags(function: Callable[..., Any]) -> list[inspect.Parameter]:
        parameters = inspect.signature(function).parameters.values()
        return [item.replace(kind=item.KEYWORD_ONLY) for item in parameters if item.kind is not item.VAR_KEYWORD]

    def decorate_function(function: Callable[..., output.CommandOutput]) -> Callable[..., None]:
        @functools.wraps(function)
        def invoke_command(as_json: bool, verbose: bool, **arguments: Any) -> None:
            def execute_command() -> output.CommandOutput:
                options: Keywords = {}
                for group in groups:
                    options |= group(**{flag.name: arguments.pop(flag.name) for flag in list_flags(group)})
                explicit_options = {
                    name: x for name, x in options.items() if x is not None and x is not False and x not in ({}, [])
                }
                return function(**arguments, **explicit_options)

            raise typer.Exit(output.run_and_print(execute_command, as_json, verbose))

        flags = [flag for flag_source in (function, *groups, _parse_output_flags) for flag in list_flags(flag_source)]
        messages.FLAG_NAMES.update(flag.name for flag in flags)
        vars(invoke_command)["__signature__"] = inspect.Signature(flags)
        invoke_command.__annotations__ = {flag.name: flag.annotation for flag in flags}
        return invoke_command

    return decorate_function
