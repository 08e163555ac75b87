"""What each kind of server takes, and how it counts. Checked against each one's source."""

from typing import NamedTuple

from ce_gateway_llm.answers.readers import RunningCounts


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


#: Any other field is dropped, since each release of a server adds ways to steer it. These are
#: OpenAI's and Anthropic's, and those that nearly every server has added to them.
_COMMON = _names("""
    model messages prompt suffix input instructions system query documents texts
    stream stream_options n best_of stop stop_sequences seed echo logprobs top_logprobs logit_bias
    temperature top_p top_k min_p frequency_penalty presence_penalty repetition_penalty
    tools tool_choice parallel_tool_calls functions function_call response_format text verbosity
    reasoning reasoning_effort thinking enable_thinking chat_template_kwargs output_config
    output_format context_management cache_control include truncation store metadata user
    previous_response_id conversation prompt_cache_key safety_identifier
    encoding_format dimensions input_type top_n return_documents content tokens
""")
_OF_VLLM_AND_SGLANG = _names("""
    ignore_eos min_tokens stop_token_ids skip_special_tokens continue_final_message
    add_generation_prompt add_special_tokens return_token_ids cache_salt
""")
#: Those of Ollama's `options` that only change how it samples. The others reload the model.
OLLAMA_OPTIONS = _names("""
    num_keep seed top_k top_p min_p typical_p tfs_z repeat_last_n temperature repeat_penalty
    presence_penalty frequency_penalty mirostat mirostat_tau mirostat_eta penalize_newline stop
""")


class ServerKind(NamedTuple):
    """One program that serves models, such as vLLM."""

    name: str
    fields: frozenset[str] = _COMMON
    #: Where it puts counts in each event of a chat or a completion, if it is asked to.
    running_counts: RunningCounts | None = None
    #: Whether an input count at a stream's start is real, and whether it tells of cache hits.
    counts_early: bool = True
    counts_cache_early: bool = False
    sends_each_token: bool = False
    #: Whether it reports only one of several choices, or only the second pass of a `format`.
    counts_one_choice: bool = False
    runs_formats_twice: bool = False
    takes_limit_of_zero: bool = False
    #: Whether it may refuse a limit that the prompt leaves no room for, and not just stop early.
    refuses_overflow: bool = False


TIMINGS = RunningCounts(b"timings", ends_with_them=True)
USAGE = RunningCounts(b"usage", ends_with_them=False)

LLAMA_CPP = ServerKind(
    "llama.cpp",
    _COMMON
    | _names("""
        n_cmpl n_probs n_keep n_indent ignore_eos cache_prompt grammar grammar_lazy
        grammar_triggers preserved_tokens json_schema samplers min_keep typical_p top_n_sigma
        repeat_last_n repeat_penalty dynatemp_range dynatemp_exponent xtc_probability xtc_threshold
        mirostat mirostat_tau mirostat_eta adaptive_target adaptive_decay dry_multiplier dry_base
        dry_allowed_length dry_penalty_last_n dry_sequence_breakers t_max_predict_ms
        timings_per_token return_tokens return_progress post_sampling_probs reasoning_format
        thinking_budget_tokens reasoning_budget_tokens add_generation_prompt continue_final_message
        input_prefix input_suffix input_extra embd_normalize add_special parse_special with_pieces
    """),
    TIMINGS,
    counts_cache_early=True,
    sends_each_token=True,
    counts_one_choice=True,
    takes_limit_of_zero=True,
)
OLLAMA = ServerKind(
    "ollama",
    _COMMON | _names("options format think images context raw truncate shift"),
    counts_early=False,
    sends_each_token=True,
    runs_formats_twice=True,
)
VLLM = ServerKind(
    "vllm",
    _COMMON
    | _OF_VLLM_AND_SGLANG
    | _names("""
        structured_outputs guided_json guided_regex guided_choice guided_grammar bad_words
        allowed_token_ids length_penalty include_stop_str_in_output spaces_between_special_tokens
        truncate_prompt_tokens truncation_side prompt_logprobs return_tokens_as_token_ids
        thinking_token_budget include_reasoning repetition_detection return_token_strs instruction
        embed_dtype endianness use_activation max_tokens_per_query max_tokens_per_doc
    """),
    USAGE,
    takes_limit_of_zero=True,
    refuses_overflow=True,
)
SGLANG = ServerKind(
    "sglang",
    _COMMON
    | _OF_VLLM_AND_SGLANG
    | _names("""
        json_schema regex ebnf stop_regex no_stop_trim separate_reasoning stream_reasoning
        return_cached_tokens_details instruct
    """),
    USAGE,
    counts_cache_early=True,
    takes_limit_of_zero=True,
    refuses_overflow=True,
)
OTHER = ServerKind("other")

SERVERS = {server.name: server for server in (LLAMA_CPP, OLLAMA, VLLM, SGLANG, OTHER)}
#: By the `owned_by` of its `/v1/models`. Ollama puts a model's namespace there.
BY_OWNER = {"llamacpp": LLAMA_CPP, "vllm": VLLM, "sglang": SGLANG}
