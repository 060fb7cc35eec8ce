"""Tiny translation models with their tokenizers, in the layouts of the published checkpoints."""

import io
import json

import sentencepiece
import transformers
from language_models import FAMILIES, create_tiny_model

from actforge.exporters.data.readers.text import EXAMPLE_TEXT

GERMAN_TEXT = (
    "Der Hafen fror im Januar zu.",
    "Wie viele Monde hat Jupiter?",
    "Grüße, bis später!",
    "Öl schwimmt oben.",
)


def train_sentencepiece(path, texts, model_type="unigram"):
    """Write the model to `path`, and return its pieces other than the special ones."""
    model = io.BytesIO()
    options = {"vocab_size": 80, "hard_vocab_limit": False, "model_type": model_type, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(texts), model_writer=model, **options)
    path.write_bytes(model.getvalue())
    processor = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    return [processor.id_to_piece(index) for index in range(3, processor.get_piece_size())]


def write_vocabulary(path, tokens):
    path.write_text(json.dumps({token: index for index, token in enumerate(dict.fromkeys(tokens))}))
    return str(path)


def create_marian(directory, separate_vocabs=False):
    """The layout of Helsinki-NLP/opus-mt-en-mul: two SentencePiece models, and a vocabulary with its own ids."""
    paths = directory / "source.spm", directory / "target.spm"
    source_pieces, target_pieces = map(train_sentencepiece, paths, (EXAMPLE_TEXT, GERMAN_TEXT))
    special, options = ["</s>", "<unk>", "<pad>"], {}
    pieces = [*special, ">>de<<", ">>fr<<", *sorted(source_pieces + target_pieces)[::-1][:-2]]
    vocabulary = write_vocabulary(directory / "vocab.json", pieces)
    if separate_vocabs:
        options["target_vocab_file"] = write_vocabulary(directory / "target_vocab.json", special + target_pieces)
    tokenizer = transformers.MarianTokenizer(*map(str, paths), vocabulary, separate_vocabs=separate_vocabs, **options)
    model = create_tiny_model(
        "marian",
        vocab_size=len(tokenizer),
        decoder_vocab_size=len(tokenizer.decoder),
        share_encoder_decoder_embeddings=not separate_vocabs,
        **{"pad_token_id": 2, "eos_token_id": 0, "bos_token_id": 0, "forced_eos_token_id": 0},
    )
    model.model.decoder.layers[0].encoder_attn.q_proj.weight.data.mul_(8)  # The text then depends on the source.
    model.generation_config.update(
        no_repeat_ngram_size=1, bad_words_ids=[[2]], num_beams=4, renormalize_logits=True, max_length=24
    )
    return model, tokenizer


def create_fairseq_model(family, vocab_size, **overrides):
    model = create_tiny_model(family, vocab_size=vocab_size, pad_token_id=1, bos_token_id=0, **overrides)
    model.generation_config.no_repeat_ngram_size = 1  # Random weights would repeat one token, whatever the input.
    return model


def create_m2m100(directory):
    """The layout of facebook/m2m100_418M, whose model has more ids than its tokenizer."""
    path = directory / "sentencepiece.bpe.model"
    pieces = train_sentencepiece(path, EXAMPLE_TEXT + GERMAN_TEXT, "bpe")
    vocabulary = write_vocabulary(directory / "vocab.json", ["<s>", "<pad>", "</s>", "<unk>", *sorted(pieces)])
    languages = [f"__{code}__" for code in ("en", "ha", "is", "ja", "cs", "ru", "zh", "de")]
    tokenizer = transformers.M2M100Tokenizer(
        vocabulary, str(path), language_codes="wmt21", additional_special_tokens=languages
    )
    return create_fairseq_model("m2m_100", len(pieces) + 20), tokenizer


def create_fast_checkpoint(family, class_name, _directory, **options):
    pieces = ["<s>", "<pad>", "</s>", "<unk>", "▁", *"abcdefghijklmnopqrstuvwxyz"]
    vocabulary = {x: i for i, x in enumerate(pieces)} if "Nllb" in class_name else [(x, -1.0) for x in pieces]
    tokenizer = getattr(transformers, class_name)(vocab=vocabulary, **options)
    return create_fairseq_model(family, len(tokenizer)), tokenizer


def create_plbart(directory):
    train_sentencepiece(path := directory / "sentencepiece.bpe.model", EXAMPLE_TEXT, "bpe")
    tokenizer = transformers.PLBartTokenizer(str(path))
    return create_fairseq_model("plbart", len(tokenizer), **FAMILIES["bart"]), tokenizer
