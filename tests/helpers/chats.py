"""Chat templates with the habits of well-known families, on a tokenizer that would add a BOS of its own."""

from copy import deepcopy
from functools import cache

import tiny

TEMPLATES = {
    # Trims each content, and always writes a system turn, whose words also occur in the tests' messages.
    "llama3": r"""
{{- bos_token + '<|head|>system<|/head|>\n\nThe cat of France sat on the mat. Date: ' + date_string|default('today') }}
{%- if messages[0].role == 'system' %}{{ '\n\n' + messages[0].content|trim }}{% endif %}{{ '<|end|>' }}
{%- for m in messages if m.role != 'system' %}
    {{- '<|head|>' + m.role + '<|/head|>\n\n' + m.content|trim + '<|end|>' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|head|>assistant<|/head|>\n\n' }}{% endif %}""",
    # Trims, renames the assistant, folds the system prompt into the first turn, and wants the roles to alternate.
    "gemma": r"""
{{- bos_token }}
{%- for m in messages if m.role != 'system' %}
    {%- if (m.role == 'user') != (loop.index0 is even) %}{{ raise_exception('Roles must alternate') }}{% endif %}
    {{- '<|head|>' + ('model' if m.role == 'assistant' else m.role) + '\n' }}
    {%- if loop.first and messages[0].role == 'system' %}{{ messages[0].content + '\n\n' }}{% endif %}
    {{- m.content|trim + '<|end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|head|>model\n' }}{% endif %}""",
    # Has no generation prompt, puts a space before a reply, moves the system prompt, and skips unknown roles.
    "mistral": r"""
{{- bos_token }}
{%- for m in messages if m.role != 'system' %}
    {%- if m.role == 'user' %}
        {%- set system = messages[0].content + '\n\n' if loop.last and messages[0].role == 'system' else '' %}
        {{- '[INST] ' + system + m.content + '[/INST]' }}
    {%- elif m.role == 'assistant' %}{{ ' ' + m.content|trim + eos_token }}{% endif %}
{%- endfor %}""",
    # Has no BOS, drops the thoughts of earlier replies, and opens the last one with a thought.
    "qwen3": r"""
{%- for m in messages %}
    {{- '<|head|>' + m.role + '\n' }}
    {%- if m.role == 'assistant' %}
        {%- if loop.last %}{{ '<think>\n\n</think>\n\n' }}{% endif %}
        {{- m.content.split('</think>')[-1].lstrip('\n') }}
    {%- else %}{{ m.content }}{% endif %}
    {{- '<|end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|head|>assistant\n' }}
    {%- if enable_thinking is false %}{{ '<think>\n\n</think>\n\n' }}{% endif %}
{%- endif %}""",
}
TEMPLATES = {name: template.lstrip() for name, template in TEMPLATES.items()}
SPECIAL = ["<|head|>", "<|/head|>", "<|end|>", "[INST]", "[/INST]", "<think>", "</think>"]


@cache
def tokenizer(style):
    own = deepcopy(tiny.tokenizer(bos=True))
    own.add_tokens(SPECIAL, special_tokens=True)
    own.chat_template = TEMPLATES[style]
    return own


@cache
def model():
    return tiny.build("llama", vocab_size=tiny.VOCABULARY + len(SPECIAL))


def chat(*turns, system=None):
    """Messages of the user and the assistant in turn."""
    messages = [{"role": ("user", "assistant")[number % 2], "content": own} for number, own in enumerate(turns)]
    return messages if system is None else [{"role": "system", "content": system}, *messages]


def applied(own, messages, **options):
    """The ids that transformers itself gives."""
    is_begun = messages[-1]["role"] == "assistant"
    options = {"add_generation_prompt": not is_begun, "continue_final_message": is_begun, **options}
    return tuple(own.apply_chat_template(messages, return_dict=False, **options))
