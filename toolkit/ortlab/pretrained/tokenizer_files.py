"""Reads a repository's tokenizer so that it gives transformers' ids, and writes it back."""

import json
from collections.abc import Mapping
from typing import Any

from ortlab.base import files
from ortlab.base.errors import FileError, warn
from ortlab.data.text.preparation import INPUTS, MOST_TOKENS, TextPreparation, parse_tokenizer
from ortlab.graph.signature import Port
from ortlab.pretrained import configs
from ortlab.pretrained.repository import Repository

_SENTENCEPIECE = ("tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "spm.model")
_BERT_TOKENS = {f"{role}_token": f"[{role.upper()}]" for role in ("unk", "sep", "cls", "pad", "mask")}
# They name code, other files, or padding and truncation that are not used.
_DROPPED = frozenset("auto_map tokenizer_file name_or_path max_length max_len stride is_local".split())


def read(
    repository: Repository, config: dict[str, Any], ports: Mapping[str, Port], causal: bool, tags: bool
) -> TextPreparation | None:
    from tokenizers import normalizers

    settings = repository.settings("special_tokens_map.json") | repository.settings("tokenizer_config.json")
    if repository.has("chat_template.jinja"):
        settings["chat_template"] = _text(repository, "chat_template.jinja")
    sentences = repository.settings("sentence_bert_config.json")
    try:
        if (tokenizer := _tokenizer(repository, config, settings)) is None:
            return None
        _apply(settings, tokenizer)
        if sentences.get("do_lower_case"):
            steps = [normalizers.Lowercase(), tokenizer.normalizer]
            tokenizer.normalizer = normalizers.Sequence([step for step in steps if step is not None])
        pad_id = _pad_id(tokenizer, config, settings)
    except (TypeError, ValueError, AttributeError, KeyError) as error:
        raise FileError(f"The tokenizer's settings in '{repository.name}' are damaged: {error}") from error
    fixed = next(iter((ports["input_ids"].shape or ())[1:]), None)
    limits = (
        sentences.get("max_seq_length") or settings.get("model_max_length", settings.get("max_len")),
        configs.positions(config),
    )
    limit = min((n for n in limits if isinstance(n, int) and 0 < n <= MOST_TOKENS), default=None)
    return TextPreparation(
        tokenizer.to_str(),
        [name for name in INPUTS if name in ports],
        pad_id,
        fixed if isinstance(fixed, int) else limit,
        isinstance(fixed, int),
        {key: value for key, value in settings.items() if key not in _DROPPED},
        causal,
        tags,
    )


def written(preparation: TextPreparation) -> dict[str, str]:
    """The content of each of the tokenizer's files."""
    settings = dict(preparation.settings)
    settings["pad_token"] = preparation.uncut.id_to_token(preparation.pad_id)
    if preparation.max_length is not None:
        settings["model_max_length"] = preparation.max_length
    return {"tokenizer.json": preparation.tokenizer, "tokenizer_config.json": json.dumps(settings, indent=2)}


def _text(repository: Repository, name: str) -> str:
    with files.reading(repository.path(name)) as file:
        return file.read().decode("utf-8-sig", "replace")


def _tokenizer(repository: Repository, config: dict[str, Any], settings: dict[str, Any]) -> Any:
    import tokenizers

    if repository.has("tokenizer.json"):
        return parse_tokenizer(_text(repository, "tokenizer.json"))
    kind = str(settings.get("tokenizer_class") or config.get("model_type")).lower()
    kind = kind.removesuffix("fast").removesuffix("tokenizer")
    if repository.has("vocab.txt") and kind in ("bert", "distilbert", "electra", "mobilebert", "none"):
        words = _text(repository, "vocab.txt").replace("\r\n", "\n").removesuffix("\n").split("\n")
        settings.setdefault("tokenizer_class", "BertTokenizer")
        settings |= {role: settings.get(role) or token for role, token in _BERT_TOKENS.items()}
        special = {role: _content(settings[role]) for role in _BERT_TOKENS}
        built = tokenizers.BertWordPieceTokenizer({word: at for at, word in enumerate(words)}, **special)
        return parse_tokenizer(built.to_str())
    if others := [name for name in ("vocab.txt", "vocab.json", *_SENTENCEPIECE) if repository.has(name)]:
        warn(
            f"'{repository.name}' has '{others[0]}' but no tokenizer.json, so the model takes token ids and "
            "no texts. transformers writes that file, with the tokenizer's save_pretrained(folder)."
        )
    return None


def _apply(settings: dict[str, Any], tokenizer: Any) -> None:
    """Where `tokenizer_config.json` and `tokenizer.json` disagree, transformers follows the first."""
    from tokenizers import AddedToken, normalizers, pre_tokenizers

    if isinstance(normalizer := tokenizer.normalizer, normalizers.BertNormalizer):
        normalizer.lowercase = settings.get("do_lower_case", normalizer.lowercase)
        normalizer.strip_accents = settings.get("strip_accents", normalizer.strip_accents)
        normalizer.handle_chinese_chars = settings.get(
            "tokenize_chinese_chars", normalizer.handle_chinese_chars
        )
    prefix = settings.get("add_prefix_space")
    if isinstance(tokenizer.pre_tokenizer, pre_tokenizers.ByteLevel) and prefix is not None:
        tokenizer.pre_tokenizer.add_prefix_space = prefix
    # Early files of Llama's kind put a space in front of every text, even one that begins with a space.
    if str(settings.get("tokenizer_class")).startswith("LlamaTokenizer") and tokenizer.pre_tokenizer is None:
        scheme = "never" if prefix is False else "always" if settings.get("legacy") else "first"
        tokenizer.normalizer = None
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    known = tokenizer.get_added_tokens_decoder()
    for number, token in sorted(
        (int(n), each) for n, each in settings.get("added_tokens_decoder", {}).items()
    ):
        if number not in known:
            tokenizer.add_tokens([AddedToken(**{k: v for k, v in token.items() if k != "__type"})])


def _pad_id(tokenizer: Any, config: dict[str, Any], settings: dict[str, Any]) -> int:
    """The model's own comes first: a decoder that classifies finds its last token by it."""
    candidates = (
        config.get("pad_token_id"),
        *(tokenizer.token_to_id(_content(settings.get(role))) for role in ("pad_token", "eos_token")),
        config.get("eos_token_id"),
    )
    return next((each for each in candidates if isinstance(each, int) and each >= 0), 0)


def _content(token: Any) -> str:
    return str(token["content"] if isinstance(token, dict) else token or "")
