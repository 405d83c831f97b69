"""A small Llama that vLLM takes for gpt-oss, and that answers in Harmony, gpt-oss's format.

Its layer adds nothing, so each token is chosen by the one before it. Where a token has several successors, a presence
penalty makes them take their turns.
"""

import itertools

import torch
import transformers
from openai_harmony import HarmonyEncodingName, load_harmony_encoding
from tokenizers import Tokenizer, models

_VOCABULARY = 201088
_WIDTH = 192
_WORDS = 50
_ENCODING = load_harmony_encoding(HarmonyEncodingName.HARMONY_GPT_OSS)


def _tokens(text):
    return _ENCODING.encode(text, allowed_special="all")


def _words(first):
    """Each is one token."""
    texts = (_ENCODING.decode([token]) for token in itertools.count(first))
    return "".join(itertools.islice((text for text in texts if text[0] == " " and text[1:].isalpha()), _WORDS))


REASONING, ANSWER, NOTE = _words(10_000), _words(11_000), _words(12_000)
_THINKING = f"assistant<|channel|>analysis<|message|>{REASONING}<|end|><|start|>assistant<|channel|>"
_ANSWERING = f"final<|message|>{ANSWER}<|return|>"
_CALLING = f'commentary to=functions.note<|constrain|>json<|message|>{{"words":"{NOTE}"}}<|call|>'

ARGUMENTS = ["--hf-overrides", '{"model_type": "gpt_oss"}']
ANSWERS = {"presence_penalty": 2}
CALLS_THE_TOOL = ANSWERS | {"logit_bias": {str(_tokens(text)[0]): -100 for text in ("final", ANSWER)}}


def write(folder):
    successors = {}
    for script in (_THINKING + _ANSWERING, _THINKING + _CALLING):
        for token, following in itertools.pairwise(_tokens(script)):
            successors.setdefault(token, {})[following] = None
    shape = {"hidden_size": _WIDTH, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 3}
    shape |= {"vocab_size": _VOCABULARY, "max_position_embeddings": 4096, "eos_token_id": _tokens("<|return|>")[0]}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**shape))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.zero_()
        model.model.norm.weight += _WIDTH**-0.5
        for axis, (token, followers) in enumerate(successors.items()):
            model.model.embed_tokens.weight[token, axis] = 1
            for turn, following in enumerate(followers):
                model.lm_head.weight[following, axis] = 30 - turn / 2
    model.bfloat16().save_pretrained(folder)

    # vLLM encodes prompts and parses answers with Harmony's own vocabulary.
    names = {token: _ENCODING.decode([token]) for token in (*successors, *_tokens("<|return|><|call|>"))}
    vocabulary = {names.get(token, f"<{token}>"): token for token in range(_VOCABULARY)}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="<0>"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|return|>").save_pretrained(folder)
    return folder
