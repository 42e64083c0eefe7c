"""Small tokenizers, and chat templates that behave as those of well-known models do."""

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

SPECIAL = ["<bos>", "<eos>", "<turn>", "<end>", "<call_end>", "<head>", "</head>"]
CORPUS = [
    "The quick brown fox jumps over the lazy dog.\n\n\nuser assistant system Hello there",
    "assistant\n\nHi, yes and no. Answer: Paris 1234567890 aaaaaaaaaaaaaaaa      \n\n\n\n",
] * 4

# As SmolLM2's: a default system prompt, and nothing about tools.
DEFAULT_SYSTEM = """
{%- if messages[0].role != 'system' %}{{ '<turn>system\nBe kind.<end>\n' }}{% endif %}
{%- for m in messages %}{{ '<turn>' + m.role + '\n' + m.content + '<end>\n' }}{% endfor %}
{%- if add_generation_prompt %}{{ '<turn>assistant\n' }}{% endif %}"""

# As Qwen2.5's: tools and their calls, and silence about a role that it does not know.
TOOLS = """
{%- if tools %}{{ '<turn>system\n' + tools | tojson + '<end>\n' }}{% endif %}
{%- for m in messages if m.role in ['system', 'user', 'assistant', 'tool'] %}
  {{- '<turn>' + m.role + '\n' + m.content }}
  {%- for call in m.tool_calls %}{{ call.function.name + call.function.arguments | tojson }}
  {%- endfor %}{{ '<end>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<turn>assistant\n' }}{% endif %}"""

# As Qwen3's: only the last reply keeps its reasoning, and it gets an empty block if it has none.
THINKING = """
{%- for m in messages %}
  {{- '<turn>' + m.role + '\n' }}
  {%- if m.role == 'assistant' %}
    {%- set parts = m.content.split('</think>') %}
    {%- set thought = m.reasoning_content or (parts[:-1] | join).split('<think>')[-1] %}
    {%- if loop.last %}{{ '<think>' + thought + '</think>' }}{% endif %}
    {{- parts[-1] }}
  {%- else %}{{ m.content }}{% endif %}
  {{- '<end>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
  {{- '<turn>assistant\n' + ('<think></think>' if enable_thinking is false else '') }}
{%- endif %}"""

# As Llama 3.1's: its own start token, trimmed content, tool results quoted as JSON, and for a tool
# call another end and no content.
HEADERS = """
{{- bos_token }}
{%- for m in messages %}
  {{- '<head>' + m.role + '</head>\n\n' }}
  {%- if 'tool_calls' in m %}
    {%- set call = m.tool_calls[0].function %}
    {{- call.name + call.arguments | tojson + '<call_end>' }}
  {%- elif m.role == 'tool' %}{{ m.content | tojson + '<end>' }}
  {%- else %}{{ m.content | trim + '<end>' }}{% endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<head>assistant</head>\n\n' }}{% endif %}"""

TEMPLATES = {"default_system": DEFAULT_SYSTEM, "tools": TOOLS, "thinking": THINKING}
TEMPLATES["headers"] = HEADERS

# What the first two render before a user's "Q", and for it.
SYSTEM = "<turn>system\nBe kind.<end>\n"
ASK = "<turn>user\nQ<end>\n<turn>assistant\n"


def build_tokenizer(template=DEFAULT_SYSTEM, *, bos=False, eos="<end>", sentencepiece=False):
    tokenizer = Tokenizer(models.BPE())
    if sentencepiece:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        tokenizer.decoder = decoders.Metaspace(prepend_scheme="never")
        alphabet = [chr(code) for code in range(10, 127)] + list("é日本😀")
    else:
        # Without the usual splitting into words, tokens merge across every boundary that they can.
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=len(alphabet) + 70,
        special_tokens=SPECIAL,
        initial_alphabet=alphabet,
        show_progress=False,
    )
    tokenizer.train_from_iterator(CORPUS, trainer)
    if bos:
        tokenizer.post_processor = processors.TemplateProcessing(
            single="<bos> $A", special_tokens=[("<bos>", SPECIAL.index("<bos>"))]
        )
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<bos>", eos_token=eos, chat_template=template
    )
