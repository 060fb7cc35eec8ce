"""Chat prompts, compared with Transformers' `apply_chat_template`."""

import json
from types import SimpleNamespace

import pydantic
import pytest
import transformers
from language_models import create_byte_tokenizer, create_tiny_model
from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers

import actforge
from actforge.exporters.generation.settings import _build_generation
from actforge.runtime.generation.text import TextCodec

TOOL_TEMPLATE = """
{%- if tools %}<s>{{ tools | tojson(indent=1) }}{{ tools[0] | tojson(true) }}{{ tools[0] }}</s>{% endif %}
{% for m in messages %}
<s>{{ m.role }}:{{ m.reasoning_content }}{{ m.tool_call_id }}
  {% if m.content is string %}{{ m.content }}{% elif m.content is mapping %}{{ m.content | tojson }}
  {% else %}{% for part in m.content %}({{ part.text }}){% endfor %}{% endif %}
  {% for call in m.tool_calls %}{{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor %}</s>
{% endfor %}
{% if add_generation_prompt %}<s>{% endif %}{% if enable_thinking is false %}no{% endif %}{{ documents }}"""
PARTS = [{"type": "text", "text": "a "}, {"type": "text", "text": "b"}]


@pytest.fixture
def create_codec(tmp_path):
    def create(template, tokenizer=None):
        tokenizer = tokenizer or create_byte_tokenizer()
        tokenizer.chat_template = template
        tokenizer.backend_tokenizer.save(str(file := tmp_path / "tokenizer.json"))
        manifest = SimpleNamespace(generation=_build_generation(create_tiny_model("llama"), tokenizer, 4096))
        return TextCodec(SimpleNamespace(manifest=manifest, find_tokenizer_file=lambda: file)), tokenizer

    return create


def encode_reference(tokenizer, messages, **options):
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, **options)["input_ids"]


def create_call(arguments):
    call = {"id": "1", "type": "function", "function": {"name": "add", "arguments": arguments}}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


@pytest.mark.parametrize("text", ["é <b> & 'c' <", "</s><s>", r"\ufdd0</s>"])
@pytest.mark.parametrize("format_arguments", [dict, json.dumps])
def test_tool_chat_matches_transformers(create_codec, text, format_arguments):
    codec, tokenizer = create_codec({"default": "unused", "tool_use": TOOL_TEMPLATE})
    tools = [{"type": "function", "function": {"name": "add", "description": text, "parameters": {text: [1, None]}}}]
    variables, arguments = {"enable_thinking": False, "documents": [{"text": text}]}, {"z": [text], text: 2}
    messages = [
        {"role": "user", "content": [*PARTS, {"type": "text", "text": text}]},
        {"role": "tool", "tool_call_id": text, "content": {"sum": text}},
        {"role": "assistant", "content": text, "reasoning": text, "tool_calls": None},
    ]
    ids = codec.encode_chat([*messages, create_call(format_arguments(arguments))], tools, variables)
    expected = encode_reference(tokenizer, [*messages, create_call(arguments)], tools=tools, **variables)
    assert tokenizer.decode(ids) == tokenizer.decode(expected)
    assert [token for token in ids if token < 3] == [1, 2] * 5 + [1]
    assert (ids == expected) == ("</s>" not in text)
    assert tokenizer.decode(codec.encode_chat(messages)) == "unused"


@pytest.mark.parametrize(
    "expression", ["m.content", "'>' + m.content", "m.content if m.content is string else ''", "m.content | tojson"]
)
def test_parts_are_joined_for_a_template_that_takes_strings(create_codec, expression):
    codec, tokenizer = create_codec("{% for m in messages %}{{ " + expression + " }}{% endfor %}")
    expected = encode_reference(tokenizer, [{"role": "user", "content": "a b"}])
    assert codec.encode_chat([{"role": "user", "content": PARTS}]) == expected


def test_template_that_concatenates_content_and_arguments(create_codec):
    codec, tokenizer = create_codec("{{ messages[0].content + '>' + messages[0].tool_calls[0].function.arguments }}")
    assert tokenizer.decode(codec.encode_chat([create_call('{"x":1}')])) == '>{"x":1}'


def test_adjacent_parts_cannot_form_a_special_token(create_codec):
    codec, tokenizer = create_codec("{% for part in messages[0].content %}{{ part.text | trim }}{% endfor %}</s>")
    parts = [{"type": "text", "text": text} for text in ("< ", "/", "s>")]
    ids = codec.encode_chat([{"role": "user", "content": parts}])
    assert (tokenizer.decode(ids), ids.count(2)) == ("</s></s>", 1)


def test_escaping_keeps_the_whitespace_handling_of_special_tokens(create_codec):
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate("▁abs<>")}, []))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.add_special_tokens([AddedToken("<s>", rstrip=True)])
    template = "{% for m in messages %}<s> {{ m.content }}{% endfor %}"
    codec, tokenizer = create_codec(template, transformers.PreTrainedTokenizerFast(tokenizer_object=backend))
    ids = codec.encode_chat([{"role": "user", "content": text} for text in ("a", "b<s>")])
    assert tokenizer.convert_ids_to_tokens(ids) == ["<s>", "a", "<s>", "b", "<", "s", ">"]
    assert codec.encode("<s>") == [6]


def test_pydantic_message_and_unused_tools(create_codec, capsys):
    codec, tokenizer = create_codec("{{ messages[0].content }}")
    message = pydantic.create_model("Message", role=str, content=str)(role="user", content="a")
    assert codec.encode_chat([message], [{"name": "add"}]) == encode_reference(tokenizer, [message])
    assert "does not use `tools=`" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("message", "variables", "cause"),
    [
        ({"role": "user", "content": None}, {}, "Each message"),
        ({"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a.png"}}]}, {}, "only text"),
        ({"role": "assistant", "tool_calls": ["add"]}, {}, "tool_calls of message 0"),
        (create_call("{"), {}, "'add' are not JSON"),
        (create_call("[" * 2000 + "]" * 2000), {}, "nested too deeply"),
        (create_call({}), {"messages": []}, "cannot set 'messages'"),
        (create_call({}), {"name": object()}, "got object"),
        (create_call("{}"), {}, "roles must alternate"),
    ],
)
def test_invalid_chat_is_rejected(create_codec, message, variables, cause):
    codec, _ = create_codec("{{ raise_exception('roles must alternate') }}")
    with pytest.raises(actforge.InputError, match=cause):
        codec.encode_chat([message], None, variables)
